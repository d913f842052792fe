import { Copyable } from "@weirmq/client/ui/Copy";
import { Card } from "../common/Page";
import { Authenticators } from "./Authenticators";
import { Roles } from "./Roles";

export function Access({ broker }: { broker: string }) {
  const server = `--server ${location.origin} --token TOKEN`;
  return (
    <>
      <Authenticators broker={broker} />
      <Roles broker={broker} />
      <Card
        title="Configuration as code"
        about="Keep this broker's configuration in a TOML file. Make the API token on your account's page."
      >
        <Copyable what="the export command" text={`weirmq ${server} export -b ${broker} > ${broker}.toml`} />
        <Copyable what="the apply command" text={`weirmq ${server} apply ${broker}.toml --dry-run`} />
      </Card>
    </>
  );
}
