import { type Schema, ifMatch } from "@weirmq/client/api";
import { plural } from "@weirmq/client/format";
import { Empty, Name, Notice } from "@weirmq/client/ui/Text";
import { Plus, ShieldCheck } from "lucide-react";
import { useState } from "react";
import { Confirm } from "../common/Forms";
import { Card, Loaded } from "../common/Page";
import { ChangeButton } from "../common/permission";
import { Table } from "../common/Table";
import { api, usePagedQuery } from "../queries";
import { AuthenticatorDialog } from "./AuthenticatorDialog";

type Authenticator = Schema["Authenticator"];

function admits({ type, ca_subjects, revoked, issuer, url }: Authenticator): string {
  if (type === "http") return `Logins that ${url} allows`;
  if (type === "jwt") return issuer ? `Tokens from ${issuer}` : "Tokens signed with its key";
  const exceptions = revoked ? `, but for ${plural(revoked, "revoked certificate")}` : "";
  return `Certificates from ${ca_subjects.join("; ")}${exceptions}`;
}

export function Authenticators({ broker }: { broker: string }) {
  const [open, setOpen] = useState<{ authenticator?: Authenticator }>();
  const { read, paging } = usePagedQuery(["authenticators", broker], (query) =>
    api.GET("/api/v1/brokers/{broker}/authenticators", { params: { path: { broker }, query } }),
  );
  const button = (
    <ChangeButton onClick={() => setOpen({})}>
      <Plus /> New authenticator
    </ChangeButton>
  );
  const actions = (authenticator: Authenticator) => {
    const params = { path: { broker, name: authenticator.name }, ...ifMatch(authenticator) };
    return (
      <>
        <ChangeButton className="quiet" onClick={() => setOpen({ authenticator })}>
          Edit
        </ChangeButton>
        <Confirm
          quiet
          verb="Delete"
          title="Delete this authenticator?"
          call={() => api.DELETE("/api/v1/brokers/{broker}/authenticators/{name}", { params })}
        >
          The clients that <Name>{authenticator.name}</Name> has admitted are disconnected. Their sessions
          stay, for another login to take.
        </Confirm>
      </>
    );
  };
  return (
    <Card
      title="Authenticators"
      about="They admit devices that have no credential here: by your CA, by tokens from your back end, or by asking it."
      actions={button}
    >
      <Loaded read={read}>
        {({ items }) => (
          <>
            {items.flatMap(({ name, warnings }) =>
              warnings.map((warning) => (
                <Notice key={name + warning} tone="warn">{`${name}: ${warning}`}</Notice>
              )),
            )}
            <Table
              label="Authenticators"
              items={items}
              id={({ name }) => name}
              paging={paging}
              empty={<Empty icon={<ShieldCheck />} title="No authenticators yet" />}
              columns={[
                { name: "Name", cell: ({ name }) => <Name>{name}</Name> },
                { name: "Admits", kind: "long", cell: admits },
                { name: "Role", cell: ({ role }) => (role ? <Name>{role}</Name> : "None") },
                { name: "Actions", kind: "actions", cell: actions },
              ]}
            />
          </>
        )}
      </Loaded>
      {open && (
        <AuthenticatorDialog
          broker={broker}
          authenticator={open.authenticator}
          onClose={() => setOpen(undefined)}
        />
      )}
    </Card>
  );
}
