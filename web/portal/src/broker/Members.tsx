import type { Schema } from "@weirmq/client/api";
import { date } from "@weirmq/client/format";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Form, Select } from "@weirmq/client/ui/Fields";
import { Empty, Name, Notice } from "@weirmq/client/ui/Text";
import { Plus, Users } from "lucide-react";
import { useState } from "react";
import { useLocation } from "wouter";
import { Confirm, Submit } from "../common/Forms";
import { Card, Loaded } from "../common/Page";
import { ChangeButton, MayChange } from "../common/permission";
import { Table } from "../common/Table";
import { api, useApiMutation, useApiQuery } from "../queries";
import { forgetBroker } from "../tabState";
import { Copyable } from "@weirmq/client/ui/Copy";

type Role = Schema["MemberRole"];

const MEMBER = "/api/v1/brokers/{broker}/members/{account}";
const INVITATIONS = "/api/v1/brokers/{broker}/invitations";
const ROLES = [
  ["viewer", "Viewer"],
  ["admin", "Admin"],
] as const;
export const ROLE_RIGHTS: Record<Role, string> = {
  viewer: "A viewer sees its clients, messages and settings, and can change nothing and publish nothing.",
  admin: "An admin can do all that the owner can, except delete the broker or give it away.",
};

export function Members({ broker, account }: { broker: Schema["Broker"]; account: Schema["Account"] }) {
  const [isInviting, setInviting] = useState(false);
  const params = { path: { broker: broker.name }, query: { limit: 1000 } };
  const read = useApiQuery(["members", broker.name], () =>
    api.GET("/api/v1/brokers/{broker}/members", { params }),
  );
  const invite = (
    <ChangeButton onClick={() => setInviting(true)}>
      <Plus /> Invite
    </ChangeButton>
  );
  return (
    <>
      <Card title="Members" about={`Besides its owner, ${broker.owner ?? "the operator"}.`} actions={invite}>
        <Loaded read={read}>
          {({ items }) => (
            <Table
              label="Members"
              items={items}
              id={(member) => member.account}
              empty={<Empty icon={<Users />} title="No members yet" />}
              columns={[
                { name: "Account", cell: (member) => <Name>{member.account}</Name> },
                { name: "Role", cell: ({ role }) => role },
                { name: "Since", cell: ({ added_at }) => date(added_at) },
                {
                  name: "Actions",
                  kind: "actions",
                  cell: (member) =>
                    member.account === account.name ? (
                      <Leave name={broker.name} />
                    ) : (
                      <MemberActions broker={broker.name} member={member} />
                    ),
                },
              ]}
            />
          )}
        </Loaded>
      </Card>
      <Invitations broker={broker.name} />
      {isInviting && <NewInvitation broker={broker.name} onClose={() => setInviting(false)} />}
    </>
  );
}

function MemberActions({ broker, member: { account, role } }: { broker: string; member: Schema["Member"] }) {
  const params = { path: { broker, account } };
  const other = role === "admin" ? "viewer" : "admin";
  return (
    <>
      <Confirm
        quiet
        verb={`Make ${other}`}
        title={`Change the role of ${account}?`}
        call={() => api.PUT(MEMBER, { params, body: { role: other } })}
      >
        {ROLE_RIGHTS[other]}
      </Confirm>
      <Confirm quiet verb="Remove" title={`Remove ${account}?`} call={() => api.DELETE(MEMBER, { params })}>
        Their access ends at once, through tokens too. The credentials that they have made for devices go on
        working.
      </Confirm>
    </>
  );
}

function Leave({ name }: { name: string }) {
  const [, navigate] = useLocation();
  const done = () => {
    forgetBroker(name);
    navigate("~/");
  };
  return (
    <MayChange value>
      <Confirm
        quiet
        verb="Leave"
        title={`Leave ${name}?`}
        call={() => api.DELETE("/api/v1/account/memberships/{name}", { params: { path: { name } } })}
        done={done}
      >
        To come back, you need a new invitation.
      </Confirm>
    </MayChange>
  );
}

function Invitations({ broker }: { broker: string }) {
  const read = useApiQuery(["invitations", broker], () =>
    api.GET(INVITATIONS, { params: { path: { broker } } }),
  );
  if (!read.data?.items.length) return null;
  const withdraw = ({ id }: Schema["Invitation"]) => (
    <Confirm
      quiet
      verb="Withdraw"
      title="Withdraw this invitation?"
      call={() => api.DELETE(`${INVITATIONS}/{id}`, { params: { path: { broker, id } } })}
    >
      Its link stops working.
    </Confirm>
  );
  return (
    <Card title="Open invitations">
      <Table
        label="Open invitations"
        items={read.data.items}
        id={({ id }) => id}
        columns={[
          { name: "Role", cell: ({ role }) => role },
          { name: "From", cell: ({ invited_by }) => <Name>{invited_by}</Name> },
          { name: "Expires", cell: ({ expires_at }) => date(expires_at) },
          { name: "Actions", kind: "actions", cell: withdraw },
        ]}
      />
    </Card>
  );
}

function NewInvitation({ broker, onClose }: { broker: string; onClose: () => void }) {
  const [role, setRole] = useState<Role>("viewer");
  const change = useApiMutation(() =>
    api.POST(INVITATIONS, { params: { path: { broker } }, body: { role } }),
  );
  return (
    <Dialog title="Invite a member" onClose={onClose}>
      {change.data?.url ? (
        <div className="stack">
          <Notice tone="good">
            Send this link to one person. It works once, within 7 days, and is not shown again.
          </Notice>
          <Copyable what="the link" text={change.data.url} />
        </div>
      ) : (
        <Form onSubmit={change.mutate}>
          <Select<Role>
            label="Role"
            options={ROLES}
            hint={ROLE_RIGHTS[role]}
            value={role}
            onChange={setRole}
          />
          <Submit change={change} onCancel={onClose}>
            Create link
          </Submit>
        </Form>
      )}
    </Dialog>
  );
}
