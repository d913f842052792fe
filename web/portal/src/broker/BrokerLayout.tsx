import type { Schema } from "@weirmq/client/api";
import { Badge, Notice } from "@weirmq/client/ui/Text";
import { Route, Switch, useLocation } from "wouter";
import { Access } from "../access/Access";
import { Connect } from "../connect/Connect";
import { ConnectorPage } from "../connectors/ConnectorPage";
import { Connectors } from "../connectors/Connectors";
import { BrokerConsole } from "../console/BrokerConsole";
import { useReadings } from "../common/Chart";
import { Tab } from "../common/Header";
import { Loaded, NotFound, useTitle } from "../common/Page";
import { MayChange } from "../common/permission";
import { BrokerAudit } from "../records/Audit";
import { api, useApiQuery } from "../queries";
import { Client } from "../observe/Client";
import { Clients } from "../observe/Clients";
import { Explain } from "../observe/Explain";
import { Groups } from "../observe/Groups";
import { Retained } from "../observe/Retained";
import { Trace } from "../observe/Trace";
import { Members } from "./Members";
import { LIVE_SECONDS, Overview } from "./Overview";
import { Settings } from "./Settings";

const TABS = [
  ["/", "Overview"],
  ["/connect", "Connect"],
  ["/access", "Access"],
  ["/console", "Browser client"],
  ["/clients", "Clients"],
  ["/groups", "Shared groups"],
  ["/retained", "Retained"],
  ["/connectors", "Connectors"],
  ["/trace", "Trace"],
  ["/explain", "Explain"],
  ["/members", "Members"],
  ["/audit", "Audit log"],
  ["/settings", "Settings"],
] as const;

export function BrokerLayout({ name, account }: { name: string; account: Schema["Account"] }) {
  const read = useApiQuery(
    ["broker", name],
    () => api.GET("/api/v1/brokers/{broker}", { params: { path: { broker: name } } }),
    1000,
  );
  return (
    <Loaded read={read} missing={<NotFound title="You have no broker of this name" />}>
      {(broker) => (
        <Pages key={broker.created_at} broker={broker} readAt={read.dataUpdatedAt} account={account} />
      )}
    </Loaded>
  );
}

function Pages({
  broker,
  readAt,
  account,
}: {
  broker: Schema["Broker"];
  readAt: number;
  account: Schema["Account"];
}) {
  const [location] = useLocation();
  // Kept here, so that the charts keep their history while another tab is shown.
  const readings = useReadings(broker, readAt, LIVE_SECONDS + 2);
  const current = TABS.findLast(([path]) => location.startsWith(path)) ?? TABS[0];
  const { name } = broker;
  useTitle(`${current[1]} \u00B7 ${name}`);
  const mayChange = broker.access !== "viewer";
  return (
    <MayChange value={mayChange}>
      <div className="row">
        <h1>{name}</h1>
        <Badge tone="info">{broker.plan}</Badge>
        {!mayChange && <Badge>You can only view it</Badge>}
        {broker.owner && broker.owner !== account.name && <small>owned by {broker.owner}</small>}
      </div>
      <nav className="tabs" aria-label="Broker">
        {TABS.filter(([path]) => mayChange || path !== "/console").map(([path, label]) => (
          <Tab key={path} href={path} isCurrent={path === current[0]}>
            {label}
          </Tab>
        ))}
      </nav>
      {broker.suspended && (
        <Notice tone="bad">
          {`The operator has suspended ${broker.self_suspended ? "this broker" : "this broker's owner"}. Its data is kept, and no client can connect.`}
        </Notice>
      )}
      <Switch>
        <Route path="/">
          <Overview broker={broker} readings={readings} />
        </Route>
        <Route path="/connect">
          <Connect broker={broker} isOperator={account.operator} />
        </Route>
        <Route path="/access">
          <Access broker={name} />
        </Route>
        <Route path="/console">
          {mayChange ? (
            <BrokerConsole broker={broker} />
          ) : (
            <NotFound title="A viewer cannot connect a client" />
          )}
        </Route>
        <Route path="/clients">
          <Clients broker={broker} />
        </Route>
        <Route path="/clients/one">
          <Client broker={name} />
        </Route>
        <Route path="/groups">
          <Groups broker={name} />
        </Route>
        <Route path="/retained">
          <Retained broker={broker} />
        </Route>
        <Route path="/connectors">
          <Connectors broker={name} />
        </Route>
        <Route path="/connectors/:connector">
          {({ connector }) => <ConnectorPage key={connector} broker={name} name={connector} />}
        </Route>
        <Route path="/trace">
          <Trace broker={name} />
        </Route>
        <Route path="/explain">
          <Explain broker={name} />
        </Route>
        <Route path="/members">
          <Members broker={broker} account={account} />
        </Route>
        <Route path="/audit">
          <BrokerAudit broker={name} />
        </Route>
        <Route path="/settings">
          <Settings broker={broker} account={account} />
        </Route>
        <Route>
          <NotFound />
        </Route>
      </Switch>
    </MayChange>
  );
}
