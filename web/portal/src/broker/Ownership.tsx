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
  const setTo = (owner: string) => () => api.PATCH("/api/v1/brokers/{broker}", { params, body: { owner } });
  const { offered_to: offeredTo } = broker;
  if (offeredTo === account.name) {
    return (
      <Card title="Owner" about="Its owner has offered it to you.">
        <div className="row">
          <Confirm verb="Become its owner" title={`Take over ${broker.name}?`} call={setTo(account.name)}>
            It counts against your account, and its usage is put down to you from now on.
          </Confirm>
        </div>
      </Card>
    );
  }
  if (broker.access !== "owner") return null;
  return (
    <Card
      title="Owner"
      about={`It belongs to ${broker.owner ?? "the operator"}, to whom its usage is put down.`}
    >
      <div className="stack narrow">
        {offeredTo && (
          <div className="row">
            <span>
              It is offered to <Name>{offeredTo}</Name>, who can accept under Settings.
            </span>
            <Confirm
              verb="Withdraw offer"
              title="Withdraw the offer?"
              call={setTo(broker.owner ?? "operator")}
            >
              Its owner stays the same.
            </Confirm>
          </div>
        )}
        <NameField
          label="New owner"
          hint={account.operator ? "Any account, or operator." : "One of its admins."}
          value={owner}
          onChange={setOwner}
        />
        {owner !== "" && (
          <div className="row">
            <Confirm
              verb="Change owner"
              title={`Give ${broker.name} away?`}
              call={setTo(owner)}
              done={() => setOwner("")}
            >
              <Name>{owner}</Name> becomes its owner{" "}
              {account.operator
                ? "now, and the present one loses all access"
                : "on accepting, and you become an admin"}
              . Its clients stay connected.
            </Confirm>
          </div>
        )}
      </div>
    </Card>
  );
}
