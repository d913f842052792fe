import type { Schema } from "@weirmq/client/api";
import { bytes, count } from "@weirmq/client/format";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Form, NameField, Select } from "@weirmq/client/ui/Fields";
import { Badge, Empty } from "@weirmq/client/ui/Text";
import { Plus, Server } from "lucide-react";
import { useState } from "react";
import { Link, useLocation } from "wouter";
import { Submit } from "../common/Forms";
import { Loaded, PageHead } from "../common/Page";
import { Search, Table } from "../common/Table";
import { makeFirstCredential } from "../tabState";
import { api, useApiMutation, usePagedQuery, usePlans } from "../queries";
import { useUrlText } from "../urlState";
import { summarise } from "./Limits";

export function Brokers({ account }: { account: Schema["Account"] }) {
  const [search, setSearch] = useUrlText("search");
  const [isCreating, setCreating] = useState(false);
  const { read, paging } = usePagedQuery(
    ["brokers", search],
    (page) => api.GET("/api/v1/brokers", { params: { query: { search, ...page } } }),
    3000,
  );
  const { operator, brokers } = account;
  const none = (
    <Empty icon={<Server />} title={search ? "No broker matches" : "No brokers yet"}>
      {!search && (
        <p>
          A broker is an isolated tenant, with its own topics, clients and credentials. A new one is ready at
          once.
        </p>
      )}
    </Empty>
  );
  return (
    <>
      <PageHead title="Brokers" about={describeAllowance(account)}>
        <button
          className="primary"
          disabled={account.plans.length === 0 || account.max_brokers === 0}
          onClick={() => setCreating(true)}
        >
          <Plus /> New broker
        </button>
      </PageHead>
      <div className="card flush">
        {(operator || brokers > 10 || search) && (
          <div className="toolbar">
            <Search label="Find a broker or an owner" value={search} onSearch={setSearch} />
          </div>
        )}
        <Loaded read={read}>
          {({ items }) => (
            <Table
              label="Brokers"
              items={items}
              id={({ name }) => name}
              paging={paging}
              empty={none}
              columns={[
                {
                  name: "Name",
                  cell: ({ name, suspended }) => (
                    <span className="row">
                      <Link href={`/brokers/${name}`}>
                        <strong>{name}</strong>
                      </Link>
                      {suspended && <Badge tone="bad">Suspended</Badge>}
                    </span>
                  ),
                },
                items.some(({ owner }) => operator || owner !== account.name) && {
                  name: "Owner",
                  cell: ({ owner }) => owner ?? "operator",
                },
                { name: "Plan", cell: ({ plan }) => plan },
                { name: "Connections", kind: "number", cell: ({ connections }) => count(connections) },
                {
                  name: "Retained",
                  kind: "number",
                  cell: ({ retained_messages }) => count(retained_messages),
                },
                { name: "Storage", kind: "number", cell: ({ storage }) => bytes(storage) },
              ]}
            />
          )}
        </Loaded>
      </div>
      {isCreating && <NewBroker account={account} onClose={() => setCreating(false)} />}
    </>
  );
}

function describeAllowance({ operator, brokers, max_brokers, plans }: Schema["Account"]): string | false {
  if (operator) return "Every broker (tenant) on this server.";
  if (plans.length === 0)
    return "Your account has no plan to make a new broker on. Ask the operator for one.";
  if (max_brokers === 0)
    return "Your account can be a member of brokers. To make your own, ask the operator.";
  return max_brokers != null && `You have ${brokers} of the ${max_brokers} that your account may have.`;
}

function NewBroker({ account, onClose }: { account: Schema["Account"]; onClose: () => void }) {
  const [, navigate] = useLocation();
  const [name, setName] = useState("");
  const [plan, setPlan] = useState(account.operator ? "unlimited" : account.plans[0]);
  const chosen = usePlans().find((one) => one.name === plan);
  const change = useApiMutation(
    () => api.POST("/api/v1/brokers", { body: { name, plan } }),
    async (broker) => {
      await makeFirstCredential(broker.name);
      navigate(`/brokers/${broker.name}/connect`);
    },
  );
  return (
    <Dialog title="New broker" onClose={onClose}>
      <Form onSubmit={change.mutate}>
        <NameField
          label="Name"
          required
          maxLength={63}
          hint="Lowercase letters, digits and hyphens."
          value={name}
          onChange={setName}
          error={change.errorAt("name")}
        />
        <Select
          label="Plan"
          options={account.plans.map((one) => [one, one])}
          hint={chosen && summarise(chosen)}
          value={plan}
          onChange={setPlan}
        />
        <Submit change={change} fields={["name"]} onCancel={onClose}>
          Create broker
        </Submit>
      </Form>
    </Dialog>
  );
}
