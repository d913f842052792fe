import { type Schema, ONLY_IF_NEW, ifMatch } from "@weirmq/client/api";
import { changedFields } from "@weirmq/client/changes";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Check, Choice, Form, NameField, fieldBinder } from "@weirmq/client/ui/Fields";
import { useState } from "react";
import { Submit } from "../common/Forms";
import { REBASED, rebasingOnConflict, useEdits } from "../common/useEdits";
import { api, useApiMutation } from "../queries";
import { Preview } from "./Preview";
import { BridgeFields, HttpFields, LoginFields, PostgresFields } from "./fields";
import { EXAMPLE_URLS, type Values, toSettings, toValues } from "./values";

type Connector = Schema["Connector"];

const ROUTE = "/api/v1/brokers/{broker}/connectors/{name}";
export const TYPE_NAMES = { postgres: "PostgreSQL", http: "HTTP", mqtt: "MQTT bridge" };
const TYPES = Object.entries(TYPE_NAMES) as [Values["type"], string][];

interface Props {
  broker: string;
  /** The one to edit. Without it, the dialog creates one. */
  connector?: Connector;
  onSaved?: (connector: Connector) => void;
  onClose: () => void;
}

export function ConnectorDialog({ broker, connector, onSaved, onClose }: Props) {
  const { base: old, values, setValues, rebase } = useEdits(connector, toValues);
  // It stays while the form is open, however many more the connector takes.
  const [taken] = useState(connector?.last_message);
  const bind = fieldBinder(values, setValues);
  const path = { broker, name: values.name };
  const create = () => api.PUT(ROUTE, { params: { path, ...ONLY_IF_NEW }, body: toSettings(values) });
  const update = (shown: Connector) => {
    const body = changedFields(toSettings(toValues(shown)), toSettings(values));
    const sent = api.PATCH(ROUTE, { params: { path, ...ifMatch(shown) }, body });
    return rebasingOnConflict(sent, () => api.GET(ROUTE, { params: { path } }), rebase);
  };
  const change = useApiMutation(
    () => (old ? update(old) : create()),
    (saved) => {
      onClose();
      onSaved?.(saved);
    },
  );
  const Fields = { postgres: PostgresFields, http: HttpFields, mqtt: BridgeFields }[values.type];
  const parts = { values, setValues, secrets: old?.secrets ?? [] };
  return (
    <Dialog wide title={old ? `Edit the connector ${old.name}` : "New connector"} onClose={onClose}>
      <Form onSubmit={change.mutate}>
        {!old && (
          <>
            <NameField label="Name" required {...bind("name")} />
            <Choice label="Type" options={TYPES} {...bind("type")} />
          </>
        )}
        <NameField
          label="URL"
          className="mono"
          required
          placeholder={EXAMPLE_URLS[values.type]}
          {...bind("url")}
        />
        <Fields {...parts} />
        <LoginFields {...parts} />
        <Check label="Also queue QoS 0 messages while the far side is down" {...bind("queue_qos0")} />
        <Preview broker={broker} values={values} taken={taken} />
        <Submit
          change={change}
          namesField
          ifOutdated={old ? REBASED : "Choose another name."}
          onCancel={onClose}
        >
          {old ? "Save" : "Create connector"}
        </Submit>
      </Form>
    </Dialog>
  );
}
