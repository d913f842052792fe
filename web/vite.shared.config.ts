import { type UserConfig, mergeConfig } from "vite";

const COMMON: UserConfig = {
  build: {
    assetsInlineLimit: 0,
    chunkSizeWarningLimit: 1000,
    license: { fileName: "licenses.txt" },
    // Libraries mark their files "use client", which means nothing without a React server.
    rolldownOptions: {
      onLog: (level, log, report) => void (log.code !== "MODULE_LEVEL_DIRECTIVE" && report(level, log)),
    },
  },
};

/** Adds what the portal's build and the extension's have in common. */
export function shared(own: UserConfig): UserConfig {
  return mergeConfig(COMMON, own);
}
