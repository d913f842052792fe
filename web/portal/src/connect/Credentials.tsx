import type { Schema } from "@weirmq/client/api";
import { counted, date } from "@weirmq/client/format";
import { Badge, Empty, Name } from "@weirmq/client/ui/Text";
import { KeyRound, Plus } from "lucide-react";
import { useState } from "react";
import { Confirm } from "../common/Forms";
import { Card, Loaded } from "../common/Page";
import { Table } from "../common/Table";
import { passes } from "../tabState";
import { api, usePages } from "../queries";
import { CredentialDialog } from "./CredentialDialog";

type Credential = Schema["Credential"];

interface Props {
  broker: string;
  onMade: (credential: Credential) => void;
  onRevoked: (username: string) => void;
}

export function Credentials({ broker, onMade, onRevoked }: Props) {
  const [open, setOpen] = useState<{ credential?: Credential }>();
  const { read, paging } = usePages(["credentials", broker], (query) =>
    api.GET("/api/v1/brokers/{broker}/credentials", { params: { path: { broker }, query } }),
  );
  const revoked = (username: string) => {
    if (passes.get(broker)?.username === username) passes.delete(broker);
    onRevoked(username);
  };
  const button = (
    <button onClick={() => setOpen({})}>
      <Plus /> New credential
    </button>
  );
  const actions = (credential: Credential) => {
    const { username } = credential;
    const revoke = () =>
      api.DELETE("/api/v1/brokers/{broker}/credentials/{username}", {
        params: { path: { broker, username } },
      });
    return (
      <>
        <button className="quiet" onClick={() => setOpen({ credential })}>
          Edit
        </button>
        <Confirm
          quiet
          verb="Revoke"
          title="Revoke this credential?"
          call={revoke}
          done={() => revoked(username)}
        >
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
              { name: "Username", cell: ({ username }) => <Name>{username}</Name> },
              { name: "Client id", cell: (one) => (one.pinned ? <Name>{one.client_id}</Name> : "Any") },
              { name: "Access", cell: ({ acl }) => (acl ? counted(acl.length, "rule") : "Everything") },
              {
                name: "Expires",
                cell: (one) =>
                  one.expired ? (
                    <Badge tone="bad">Expired</Badge>
                  ) : one.expires_at ? (
                    date(one.expires_at)
                  ) : (
                    "Never"
                  ),
              },
              { name: "Actions", kind: "actions", cell: actions },
            ]}
          />
        )}
      </Loaded>
      {open && (
        <CredentialDialog
          broker={broker}
          credential={open.credential}
          onMade={onMade}
          onClose={() => setOpen(undefined)}
        />
      )}
    </Card>
  );
}
