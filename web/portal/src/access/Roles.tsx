import { type Schema, ONLY_IF_NEW, ifMatch } from "@weirmq/client/api";
import { Dialog } from "@weirmq/client/ui/Dialog";
import { Form, NameField, fieldBinder } from "@weirmq/client/ui/Fields";
import { Empty, Name } from "@weirmq/client/ui/Text";
import { ListChecks, Plus } from "lucide-react";
import { useState } from "react";
import { Confirm, Submit } from "../common/Forms";
import { Card, Loaded } from "../common/Page";
import { ChangeButton } from "../common/permission";
import { Table } from "../common/Table";
import { REBASED, rebasingOnConflict, useEdits } from "../common/useEdits";
import { api, useApiMutation } from "../queries";
import { useRolesQuery } from "./RoleSelect";
import { FIRST_RULE, Rules, ruleFields } from "./Rules";

type Role = Schema["Role"];

const ROUTE = "/api/v1/brokers/{broker}/roles/{name}";

export function Roles({ broker }: { broker: string }) {
  const [open, setOpen] = useState<{ role?: Role }>();
  const read = useRolesQuery(broker);
  const button = (
    <ChangeButton onClick={() => setOpen({})}>
      <Plus /> New role
    </ChangeButton>
  );
  const actions = (role: Role) => (
    <>
      <ChangeButton className="quiet" onClick={() => setOpen({ role })}>
        Edit
      </ChangeButton>
      <Confirm
        quiet
        verb="Delete"
        title="Delete this role?"
        call={() => api.DELETE(ROUTE, { params: { path: { broker, name: role.name }, ...ifMatch(role) } })}
      >
        <Name>{role.name}</Name> can be deleted only if no credential or authenticator has it.
      </Confirm>
    </>
  );
  return (
    <Card
      title="Roles"
      about="One list of access rules for many credentials and authenticators. A change reaches connected clients."
      actions={button}
    >
      <Loaded read={read}>
        {({ items }) => (
          <Table
            label="Roles"
            items={items}
            id={({ name }) => name}
            empty={<Empty icon={<ListChecks />} title="No roles yet" />}
            columns={[
              { name: "Name", cell: ({ name }) => <Name>{name}</Name> },
              { name: "Rules", kind: "long", cell: ({ acl }) => <RuleSummary acl={acl} /> },
              { name: "Actions", kind: "actions", cell: actions },
            ]}
          />
        )}
      </Loaded>
      {open && <RoleDialog broker={broker} role={open.role} onClose={() => setOpen(undefined)} />}
    </Card>
  );
}

function RuleSummary({ acl }: Pick<Role, "acl">) {
  const shown = 3;
  if (acl.length === 0) return "Nothing is allowed";
  return (
    <div>
      {acl.slice(0, shown).map(({ effect, action, filter }, index) => (
        <div key={index}>
          {effect} {action} <Name>{filter}</Name>
        </div>
      ))}
      {acl.length > shown && <small>and {acl.length - shown} more</small>}
    </div>
  );
}

function toValues(role?: Role) {
  return { name: role?.name ?? "", acl: role?.acl ?? [{ ...FIRST_RULE, filter: "devices/%u/#" }] };
}

function RoleDialog({ broker, onClose, ...props }: { broker: string; role?: Role; onClose: () => void }) {
  const { base: role, values, setValues, rebase } = useEdits(props.role, toValues);
  const bind = fieldBinder(values, setValues);
  const path = { broker, name: values.name };
  const save = () =>
    api.PUT(ROUTE, { params: { path, ...(role ? ifMatch(role) : ONLY_IF_NEW) }, body: { acl: values.acl } });
  const change = useApiMutation(
    () => (role ? rebasingOnConflict(save(), () => api.GET(ROUTE, { params: { path } }), rebase) : save()),
    onClose,
  );
  const fields = ruleFields(values.acl);
  return (
    <Dialog wide title={role ? `Edit the role ${role.name}` : "New role"} onClose={onClose}>
      <Form onSubmit={change.mutate}>
        {!role && <NameField label="Name" required error={change.errorAt("name")} {...bind("name")} />}
        <Rules rules={values.acl} onChange={bind("acl").onChange} errors={fields.map(change.errorAt)} />
        <Submit
          change={change}
          fields={["name", ...fields]}
          ifOutdated={role ? REBASED : "Choose another name."}
          onCancel={onClose}
        >
          {role ? "Save" : "Create role"}
        </Submit>
      </Form>
    </Dialog>
  );
}
