import { readFileSync } from "node:fs";
import { type UserConfig, defineConfig } from "vite";
import { shared } from "../vite.shared.config.ts";

/** What runs in the editor's extension host, on Node.js. */
const host: UserConfig = {
  plugins: [
    {
      name: "licence",
      generateBundle() {
        this.emitFile({ type: "asset", fileName: "LICENSE", source: readFileSync("../../LICENSE") });
      },
    },
  ],
  ssr: { noExternal: true },
  // Otherwise ws would look for native add-ons that are not in the package.
  define: { "process.env.WS_NO_BUFFER_UTIL": "true", "process.env.WS_NO_UTF_8_VALIDATE": "true" },
  build: {
    ssr: "src/extension.ts",
    emitAssets: true,
    outDir: "dist/host",
    rolldownOptions: {
      external: ["vscode", "bufferutil", "utf-8-validate"],
      output: { format: "cjs", entryFileNames: "extension.cjs" },
    },
  },
};

/** What runs in a panel. */
const page: UserConfig = {
  build: {
    outDir: "dist/page",
    rolldownOptions: {
      input: "src/page/main.tsx",
      output: { entryFileNames: "page.js", assetFileNames: "page[extname]" },
    },
  },
};

export default defineConfig(({ mode }) => shared(mode === "host" ? host : page));
