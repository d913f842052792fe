import { IconButton } from "@weirmq/client/ui/Fields";
import { Moon, Sun, SunMoon } from "lucide-react";
import { useState } from "react";

const KEY = "theme";
const NEXT = { system: "dark", dark: "light", light: "system" } as const;
const ICONS = { system: SunMoon, dark: Moon, light: Sun };
type Theme = keyof typeof NEXT;

function savedTheme(): Theme {
  const saved = localStorage.getItem(KEY);
  return saved === "dark" || saved === "light" ? saved : "system";
}

export function applyTheme(): void {
  document.documentElement.dataset.theme = savedTheme();
}

export function ThemeButton() {
  const [theme, setTheme] = useState(savedTheme);
  const Icon = ICONS[theme];
  const change = () => {
    localStorage.setItem(KEY, NEXT[theme]);
    setTheme(NEXT[theme]);
    applyTheme();
  };
  return (
    <IconButton label={`Theme: ${theme}`} onClick={change}>
      <Icon />
    </IconButton>
  );
}
