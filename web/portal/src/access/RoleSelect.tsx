import type { Schema } from "@weirmq/client/api";
import { Select } from "@weirmq/client/ui/Fields";
import { api, useApiQuery } from "../queries";

export function useRolesQuery(broker: string) {
  return useApiQuery(["roles", broker], () =>
    api.GET("/api/v1/brokers/{broker}/roles", { params: { path: { broker }, query: { limit: 1000 } } }),
  );
}

export function useRoles(broker: string): Schema["Role"][] {
  return useRolesQuery(broker).data?.items ?? [];
}

interface Props {
  roles: Schema["Role"][];
  hint: string;
  value: string | undefined;
  onChange: (name: string | undefined) => void;
}

export function RoleSelect({ roles, ...field }: Props) {
  // The chosen role is offered even before the list has been read.
  const names = new Set([undefined, ...roles.map(({ name }) => name), field.value]);
  return <Select label="Role" options={[...names].map((name) => [name, name ?? "None"])} {...field} />;
}
