import { TriangleAlert } from "lucide-react";
import type { Schema } from "../api";
import { visible } from "../payload";

/** What a WeirMQ server has found wrong with a client. */
export function Findings({ findings }: { findings: Schema["Finding"][] }) {
  return (
    <ul className="stack tight" aria-label="Findings">
      {findings.map(({ code, message }, index) => (
        <li key={index} className="notice warn">
          <TriangleAlert />
          <div>
            <code>{code}</code>
            <p>{visible(message)}</p>
          </div>
        </li>
      ))}
    </ul>
  );
}
