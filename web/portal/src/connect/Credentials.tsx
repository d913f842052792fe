import { type Schema, ifMatch } from "@weirmq/client/api";
import { plural, date } from "@weirmq/client/format";
import { Badge, Empty, Name } from "@weirmq/client/ui/Text";
import { KeyRound, Plus } from "lucide-react";
import { useState } from "react";
import { Confirm } from "../common/Forms";
import { Card, Loaded } from "../common/Page";
import { ChangeButton } from "../common/permission";
import { Table } from "../common/Table";
import { api, usePagedQuery } from "../queries";
import { CredentialDialog } from "./CredentialDialog";

type Credential = Schema["Credential"];

interface Props {
  broker: string;
  isOperator: boolean;
  onCreated: (credential: Credential) => void;
  /** For showing the snippets of this credential. */
  onChoose: (username: string) => void;
}

/** The end of the credential or of its certificate, whichever comes first. */
function expiry({ expired, expires_at, certificate_expires_at }: Credential) {
  if (expired) return <Badge tone="bad">Expired</Badge>;
  const certificateEnd = certificate_expires_at ? Date.parse(certificate_expires_at) : Infinity;
  if (certificateEnd < Date.now()) return <Badge tone="bad">Certificate expired</Badge>;
  if (expires_at && Date.parse(expires_at) <= certificateEnd) return date(expires_at);
  return certificate_expires_at ? `${date(certificate_expires_at)} (certificate)` : "Never";
}

function access({ acl, role }: Credential): string {
  const parts = [acl && plural(acl.length, "rule"), role && `Role ${role}`].filter(Boolean);
  return parts.join(", ") || "Everything";
}

export function Credentials({ broker, isOperator, onCreated, onChoose }: Props) {
  const [open, setOpen] = useState<{ credential?: Credential }>();
  const { read, paging } = usePagedQuery(["credentials", broker], (query) =>
    api.GET("/api/v1/brokers/{broker}/credentials", { params: { path: { broker }, query } }),
  );
  const button = (
    <ChangeButton onClick={() => setOpen({})}>
      <Plus /> New credential
    </ChangeButton>
  );
  const actions = (credential: Credential) => {
    const { username } = credential;
    const revoke = () =>
      api.DELETE("/api/v1/brokers/{broker}/credentials/{username}", {
        params: { path: { broker, username }, ...ifMatch(credential) },
      });
    return (
      <>
        <button className="quiet" onClick={() => onChoose(username)}>
          Snippets
        </button>
        <ChangeButton className="quiet" onClick={() => setOpen({ credential })}>
          Edit
        </ChangeButton>
        <Confirm quiet verb="Revoke" title="Revoke this credential?" call={revoke}>
          Clients that use <Name>{username}</Name> are disconnected. Their sessions stay, for another
          credential to take.
        </Confirm>
      </>
    );
  };
  return (
    <Card
      title="All credentials"
      about="Give each device its own, with rules for what it may publish and subscribe to."
      actions={button}
    >
      <Loaded read={read}>
        {({ items }) => (
          <Table
            label="Credentials"
            items={items}
            id={({ username }) => username}
            paging={paging}
            empty={<Empty icon={<KeyRound />} title="No credentials yet" />}
            columns={[
              {
                name: "Username",
                cell: (one) => (
                  <>
                    <Name>{one.username}</Name> {one.temporary && <Badge>temporary</Badge>}
                  </>
                ),
              },
              { name: "Client id", cell: (one) => (one.pinned ? <Name>{one.client_id}</Name> : "Any") },
              { name: "Access", cell: access },
              {
                name: "Expires",
                cell: expiry,
              },
              { name: "Actions", kind: "actions", cell: actions },
            ]}
          />
        )}
      </Loaded>
      {open && (
        <CredentialDialog
          broker={broker}
          isOperator={isOperator}
          credential={open.credential}
          onCreated={onCreated}
          onClose={() => setOpen(undefined)}
        />
      )}
    </Card>
  );
}
