import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import type { Plugin } from "vite";
import { shared } from "../vite.shared.config.ts";

/** For `npm run dev`: a `weirmq serve` with its default settings. */
const SERVER = "http://127.0.0.1:8080";

/** The server sends these as they are to a browser that takes gzip. */
const gzip: Plugin = {
  name: "gzip",
  writeBundle({ dir = "" }, bundle) {
    for (const name of Object.keys(bundle).filter((name) => /\.(js|css)$/.test(name))) {
      writeFileSync(join(dir, `${name}.gz`), gzipSync(readFileSync(join(dir, name)), { level: 9 }));
    }
  },
};

export default shared({
  plugins: [gzip],
  server: { proxy: { "/api": SERVER, "/mqtt": { target: SERVER, ws: true } } },
});
