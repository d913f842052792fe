import { type Schema, ifMatch } from "@weirmq/client/api";
import { NameField } from "@weirmq/client/ui/Fields";
import { Name } from "@weirmq/client/ui/Text";
import { useState } from "react";
import { Confirm } from "../common/Forms";
import { Card } from "../common/Page";
import { api } from "../queries";

export function Ownership({ broker, account }: { broker: Schema["Broker"]; account: Schema["Account"] }) {
  const [owner, setOwner] = useState("");
  const params = { path: { broker: broker.name }, ...ifMatch(broker) };
  return (
    <Card
      title="Owner"
      about={`It belongs to ${broker.owner ?? "the operator"}, to whom its usage is put down.`}
    >
      <div className="stack narrow">
        <NameField
          label="New owner"
          hint={account.operator ? "Any account, or operator." : "One of its members."}
          value={owner}
          onChange={setOwner}
        />
        {owner !== "" && (
          <div className="row">
            <Confirm
              verb="Change owner"
              title={`Give ${broker.name} away?`}
              call={() => api.PATCH("/api/v1/brokers/{broker}", { params, body: { owner } })}
              done={() => setOwner("")}
            >
              <Name>{owner}</Name> becomes its owner, and{" "}
              {account.operator ? "the present one loses all access" : "you become an admin"}. Its clients
              stay connected.
            </Confirm>
          </div>
        )}
      </div>
    </Card>
  );
}
