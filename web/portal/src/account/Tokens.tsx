import type { Schema } from "@weirmq/client/api";
import { date } from "@weirmq/client/format";
import { Copyable } from "@weirmq/client/ui/Copy";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Check, Form, NameField, Select, fieldBinder } from "@weirmq/client/ui/Fields";
import { Badge, Empty, Name, Notice } from "@weirmq/client/ui/Text";
import { KeyRound, Plus } from "lucide-react";
import { useState } from "react";
import { Confirm, LIFETIMES, Submit } from "../common/Forms";
import { Card, Loaded } from "../common/Page";
import { Table } from "../common/Table";
import { api, useApiMutation, usePagedQuery, useApiQuery } from "../queries";

function fullScope({ operator }: Schema["Account"]): string {
  return operator ? "The whole server: every broker and account" : "All your brokers";
}

export function Tokens({ account }: { account: Schema["Account"] }) {
  const [isCreating, setCreating] = useState(false);
  const { read, paging } = usePagedQuery(["tokens"], (query) =>
    api.GET("/api/v1/account/tokens", { params: { query } }),
  );
  const button = (
    <button onClick={() => setCreating(true)}>
      <Plus /> New token
    </button>
  );
  return (
    <Card
      title="API tokens"
      about="For the HTTP API, the weirmq command and the VS Code extension."
      actions={button}
    >
      <Loaded read={read}>
        {({ items }) => (
          <Table
            label="API tokens"
            items={items}
            id={(token) => token.id}
            paging={paging}
            empty={<Empty icon={<KeyRound />} title="No tokens yet" />}
            columns={[
              {
                name: "Name",
                cell: (token) => (
                  <>
                    <Name>{token.name}</Name> {token.read_only && <Badge>read-only</Badge>}
                  </>
                ),
              },
              { name: "Scope", cell: (token) => token.broker ?? fullScope(account) },
              { name: "Created", cell: (token) => date(token.created_at) },
              { name: "Expires", cell: (token) => (token.expires_at ? date(token.expires_at) : "Never") },
              {
                name: "Actions",
                kind: "actions",
                cell: ({ id, name }) => (
                  <Confirm
                    quiet
                    verb="Revoke"
                    title="Revoke this token?"
                    call={() => api.DELETE("/api/v1/account/tokens/{id}", { params: { path: { id } } })}
                  >
                    Programs that use <Name>{name}</Name> stop working at once.
                  </Confirm>
                ),
              },
            ]}
          />
        )}
      </Loaded>
      {isCreating && <NewToken account={account} onClose={() => setCreating(false)} />}
    </Card>
  );
}

function NewToken({ account, onClose }: { account: Schema["Account"]; onClose: () => void }) {
  const [values, setValues] = useState<{
    name: string;
    broker?: string;
    expires_in?: number;
    read_only?: boolean;
  }>({ name: "" });
  const bind = fieldBinder(values, setValues);
  const brokers = useApiQuery(["broker names"], () =>
    api.GET("/api/v1/brokers", { params: { query: { limit: 1000 } } }),
  );
  const names = brokers.data?.items.map(({ name }) => [name, name] as const) ?? [];
  const power = account.operator
    ? "It can read and delete every broker, and suspend, delete and sign in to every other account."
    : "It can read, change and delete them, and make new ones.";
  const command = `weirmq --server ${location.origin} --token TOKEN broker list`;
  const change = useApiMutation(() => api.POST("/api/v1/account/tokens", { body: values }));
  return (
    <Dialog title="New API token" onClose={onClose}>
      {change.data?.token ? (
        <div className="stack">
          <Notice tone="good">Copy it now. It is not shown again.</Notice>
          <Copyable what="the token" text={change.data.token} />
          <small>
            Send it as <code>Authorization: Bearer TOKEN</code>, or try <code>{command}</code>.
          </small>
        </div>
      ) : (
        <Form onSubmit={change.mutate}>
          <NameField
            label="Name"
            required
            maxLength={100}
            placeholder="What it is for"
            error={change.errorAt("name")}
            {...bind("name")}
          />
          <Select
            label="Scope"
            options={[[undefined, fullScope(account)], ...names]}
            hint={!values.broker && !values.read_only && power}
            {...bind("broker")}
          />
          <Select<number | undefined> label="Expires" options={LIFETIMES} {...bind("expires_in")} />
          <Check label="Read-only: it can change nothing and publish nothing" {...bind("read_only")} />
          <Submit change={change} fields={["name"]} onCancel={onClose}>
            Create token
          </Submit>
        </Form>
      )}
    </Dialog>
  );
}
