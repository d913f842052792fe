import type { ReactNode } from "react";
import { Title } from "../common/Page";

export function SignInLayout({
  title,
  about,
  children,
}: {
  title: string;
  about?: string;
  children: ReactNode;
}) {
  return (
    <div className="sign-in stack">
      <Title title={title} about={about} />
      {children}
    </div>
  );
}
