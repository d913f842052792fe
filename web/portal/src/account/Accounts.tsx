import { type Schema, responseBody } from "@weirmq/client/api";
import { date } from "@weirmq/client/format";
import { Copyable } from "@weirmq/client/ui/Copy";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Check, Form, NumberField, TextField } from "@weirmq/client/ui/Fields";
import { Badge, Empty, Notice } from "@weirmq/client/ui/Text";
import { Plus } from "lucide-react";
import { useState } from "react";
import { Confirm, Submit } from "../common/Forms";
import { Loaded, PageHead } from "../common/Page";
import { Search, Table } from "../common/Table";
import { api, useApiMutation, usePagedQuery, usePlans } from "../queries";

type Account = Schema["Account"];

function linkFor(account: string, reset_password = false) {
  return api.POST("/api/v1/accounts/{account}/login-link", {
    params: { path: { account } },
    body: { reset_password },
  });
}

export function Accounts() {
  const [search, setSearch] = useState("");
  const [open, setOpen] = useState<{ name?: string }>();
  const { read, paging } = usePagedQuery(["accounts", search], (page) =>
    api.GET("/api/v1/accounts", { params: { query: { search, ...page } } }),
  );
  const managed = read.data?.items.find(({ name }) => name === open?.name);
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
          <Search label="Find an account" onSearch={setSearch} />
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
                { name: "State", cell: (account) => <State account={account} /> },
                {
                  name: "Brokers",
                  cell: (one) =>
                    one.operator ? "All" : `${one.brokers} of ${one.max_brokers ?? "any number"}`,
                },
                { name: "Plans", cell: (one) => (one.operator ? "All" : one.plans.join(", ") || "None") },
                { name: "Since", cell: (one) => (one.operator ? "" : date(one.created_at)) },
                {
                  name: "Actions",
                  kind: "actions",
                  cell: ({ name, operator }) =>
                    !operator && (
                      <button className="quiet" onClick={() => setOpen({ name })}>
                        Manage
                      </button>
                    ),
                },
              ]}
            />
          )}
        </Loaded>
      </div>
      {open && open.name === undefined && <NewAccount onClose={close} />}
      {managed && <Manage account={managed} onClose={close} />}
    </>
  );
}

function State({ account }: { account: Account }) {
  if (account.suspended) return <Badge tone="bad">Suspended</Badge>;
  return account.has_password ? <Badge tone="good">Active</Badge> : <Badge>No password yet</Badge>;
}

function LoginLink({ url }: { url: string }) {
  return (
    <div className="stack tight">
      <Notice tone="good">
        Pass this link on. It works once, within 24 hours, and lets them set a password.
      </Notice>
      <Copyable what="the link" text={url} />
    </div>
  );
}

function NewAccount({ onClose }: { onClose: () => void }) {
  const [name, setName] = useState("");
  const change = useApiMutation(async () =>
    linkFor((await responseBody(api.POST("/api/v1/accounts", { body: { name } }))).name),
  );
  return (
    <Dialog title="New account" onClose={onClose}>
      {change.data ? (
        <LoginLink url={change.data.url} />
      ) : (
        <Form onSubmit={change.mutate}>
          <TextField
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

function Manage({ account, onClose }: { account: Account; onClose: () => void }) {
  const { name, suspended } = account;
  const params = { path: { account: name } };
  const [limits, setLimits] = useState<Schema["AccountChange"]>({});
  const [link, setLink] = useState<string>();
  const { plans, max_brokers } = { ...account, ...limits };
  const patch = (body: Schema["AccountChange"]) => api.PATCH("/api/v1/accounts/{account}", { params, body });
  const change = useApiMutation(patch, onClose);
  const allow = (plan: string, isOn: boolean) =>
    setLimits({
      ...limits,
      plans: [...(plans ?? []).filter((other) => other !== plan), ...(isOn ? [plan] : [])],
    });
  return (
    <Dialog title={name} onClose={onClose}>
      <div className="stack">
        <Form onSubmit={() => change.mutate(limits)}>
          <NumberField
            label="Maximum brokers"
            hint="Left empty, the server's setting applies."
            value={max_brokers ?? undefined}
            onChange={(max) => setLimits({ ...limits, max_brokers: max ?? null })}
          />
          <fieldset>
            <legend>Plans that it may choose</legend>
            {usePlans().map((plan) => (
              <Check
                key={plan.name}
                label={plan.name}
                value={plans?.includes(plan.name)}
                onChange={(isOn) => allow(plan.name, isOn)}
              />
            ))}
          </fieldset>
          <Submit change={change}>Save</Submit>
        </Form>
        <div className="row ruled">
          {suspended ? (
            <button onClick={() => change.mutate({ suspended: false })}>Resume</button>
          ) : (
            <>
              <Confirm
                verb="Reset password"
                title={`Reset the password of ${name}?`}
                call={() => linkFor(name, true)}
                done={({ url }) => setLink(url)}
              >
                Its password, sign-ins and tokens end now, and you get a link to pass on. Its devices stay
                connected.
              </Confirm>
              <Confirm
                verb="Suspend"
                title={`Suspend ${name}?`}
                call={() => patch({ suspended: true })}
                done={onClose}
              >
                Its connections, sign-ins and tokens end now. Its data stays, and you can resume it.
              </Confirm>
            </>
          )}
          <Confirm
            verb="Delete"
            title={`Delete ${name}?`}
            mustType={name}
            call={() => api.DELETE("/api/v1/accounts/{account}", { params })}
            done={onClose}
          >
            Its brokers go with it, with all that they hold. This cannot be undone.
          </Confirm>
        </div>
        {link && <LoginLink url={link} />}
      </div>
    </Dialog>
  );
}
