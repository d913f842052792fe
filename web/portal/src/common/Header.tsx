import type { Schema } from "@weirmq/client/api";
import { IconButton } from "@weirmq/client/ui/Fields";
import { CircleUser, LogOut } from "lucide-react";
import type { ReactNode } from "react";
import { Link, useLocation } from "wouter";
import { api, useApiMutation, useApiQuery } from "../queries";
import { ThemeButton } from "./Theme";

export function Header({ signInState }: { signInState?: Schema["Entrance"] }) {
  const [location, navigate] = useLocation();
  const signOut = useApiMutation(
    () => api.DELETE("/api/v1/sign-in"),
    () => navigate("/"),
  );
  const account = signInState?.account;
  return (
    <header className="top">
      <Link href="/" className="brand" aria-label="WeirMQ">
        <img src="/icon.svg" alt="" width={26} height={26} /> <span>WeirMQ</span>
      </Link>
      <nav aria-label="Site">
        {account && (
          <Tab href="/" isCurrent={location === "/" || location.startsWith("/brokers")}>
            Brokers
          </Tab>
        )}
        {account?.operator && <Tab href="/accounts">Accounts</Tab>}
        {account?.operator && <ClusterTab />}
        {account && <Tab href="/usage">Usage</Tab>}
        {account && <Tab href="/audit">Audit</Tab>}
        {signInState?.sandbox && <Tab href="/sandbox">Sandbox</Tab>}
      </nav>
      {signOut.error && <small role="alert">{signOut.error.message}</small>}
      <ThemeButton />
      {account ? (
        <>
          <Link href="/account" className="who" aria-label={`Account: ${account.name}`}>
            <CircleUser /> <span>{account.name}</span>
          </Link>
          <IconButton label="Sign out" onClick={() => signOut.mutate()}>
            <LogOut />
          </IconButton>
        </>
      ) : (
        location === "/sandbox" && (
          <Link href="/" className="button">
            Sign in
          </Link>
        )
      )}
    </header>
  );
}

function ClusterTab() {
  const server = useApiQuery(["server"], () => api.GET("/api/v1/server")).data;
  return server?.node ? <Tab href="/cluster">Cluster</Tab> : null;
}

export function Tab({
  href,
  isCurrent,
  children,
}: {
  href: string;
  isCurrent?: boolean;
  children: ReactNode;
}) {
  const [location] = useLocation();
  const current = isCurrent ?? location === href;
  return (
    <Link href={href} aria-current={current ? "page" : undefined} ref={current ? reveal : undefined}>
      {children}
    </Link>
  );
}

/** On a phone, the tabs scroll sideways. */
function reveal(tab: HTMLElement | null): void {
  tab?.parentElement?.scrollTo({ left: tab.offsetLeft - 80 });
}
