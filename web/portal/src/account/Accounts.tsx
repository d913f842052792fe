import { type Schema, responseBody } from "@weirmq/client/api";
import { date } from "@weirmq/client/format";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Form, NameField } from "@weirmq/client/ui/Fields";
import { Badge, Empty } from "@weirmq/client/ui/Text";
import { Plus } from "lucide-react";
import { useState } from "react";
import { Submit } from "../common/Forms";
import { Loaded, PageHead } from "../common/Page";
import { Search, Table } from "../common/Table";
import { api, useApiMutation, usePagedQuery } from "../queries";
import { useUrlText } from "../urlState";
import { LoginLink, ManageAccount } from "./ManageAccount";

type Account = Schema["Account"];

export function Accounts() {
  const [search, setSearch] = useUrlText("search");
  const [open, setOpen] = useState<{ account?: Account }>();
  const { read, paging } = usePagedQuery(["accounts", search], (page) =>
    api.GET("/api/v1/accounts", { params: { query: { search, ...page } } }),
  );
  const managed = read.data?.items.find(({ name }) => name === open?.account?.name) ?? open?.account;
  const close = () => setOpen(undefined);
  return (
    <>
      <PageHead title="Accounts" about="Everyone who can sign in to this server.">
        <button className="primary" onClick={() => setOpen({})}>
          <Plus /> New account
        </button>
      </PageHead>
      <div className="card flush">
        <div className="toolbar">
          <Search label="Find an account" value={search} onSearch={setSearch} />
        </div>
        <Loaded read={read}>
          {({ items }) => (
            <Table
              label="Accounts"
              items={items}
              id={({ name }) => name}
              paging={paging}
              empty={<Empty title="No account has that in its name" />}
              columns={[
                { name: "Name", cell: ({ name }) => <strong>{name}</strong> },
                items.some(({ email }) => email) && { name: "E-mail", cell: ({ email }) => email },
                { name: "State", cell: (account) => <State account={account} /> },
                {
                  name: "Brokers",
                  cell: describeBrokers,
                },
                { name: "Plans", cell: (one) => (one.operator ? "All" : one.plans.join(", ") || "None") },
                { name: "Since", cell: (one) => (one.operator ? "" : date(one.created_at)) },
                {
                  name: "Actions",
                  kind: "actions",
                  cell: (account) =>
                    !account.operator && (
                      <button className="quiet" onClick={() => setOpen({ account })}>
                        Manage
                      </button>
                    ),
                },
              ]}
            />
          )}
        </Loaded>
      </div>
      {open && !open.account && <NewAccount onClose={close} />}
      {managed && <ManageAccount account={managed} onClose={close} />}
    </>
  );
}

function describeBrokers({ operator, brokers, max_brokers, plans }: Account): string {
  if (operator) return "All";
  return plans.length > 0
    ? `${brokers} of ${max_brokers ?? "any number"}`
    : `${brokers}, and no plan for more`;
}

function State({ account }: { account: Account }) {
  if (account.suspended) return <Badge tone="bad">Suspended</Badge>;
  return account.has_password || account.has_sso ? (
    <Badge tone="good">Active</Badge>
  ) : (
    <Badge>No password yet</Badge>
  );
}

function NewAccount({ onClose }: { onClose: () => void }) {
  const [name, setName] = useState("");
  const change = useApiMutation(async () => {
    const account = await responseBody(api.POST("/api/v1/accounts", { body: { name } }));
    return api.POST("/api/v1/accounts/{account}/login-link", {
      params: { path: { account: account.name } },
      body: {},
    });
  });
  return (
    <Dialog title="New account" onClose={onClose}>
      {change.data ? (
        <LoginLink url={change.data.url} />
      ) : (
        <Form onSubmit={change.mutate}>
          <NameField
            label="Name"
            required
            hint="A short name, or an e-mail address."
            value={name}
            onChange={setName}
            error={change.errorAt("name")}
          />
          <Submit change={change} fields={["name"]} onCancel={onClose}>
            Create account
          </Submit>
        </Form>
      )}
    </Dialog>
  );
}
