import type { ReactNode } from "react";
import { useTitle } from "../common/Page";

export function SignInLayout({
  title,
  about,
  children,
}: {
  title: string;
  about?: string;
  children: ReactNode;
}) {
  useTitle(title);
  return (
    <div className="sign-in stack">
      <div>
        <h1>{title}</h1>
        {about && <p className="muted">{about}</p>}
      </div>
      {children}
    </div>
  );
}
