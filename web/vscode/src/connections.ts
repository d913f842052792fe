/** The saved profiles, and their connections. */

import { withoutLoginInAddress } from "@weirmq/client/address";
import { ConnectionManager } from "@weirmq/client/manager";
import {
  type Action,
  type SubscriptionRequest,
  type ConnectionUpdate,
  newSettings,
  randomHex,
} from "@weirmq/client/model";
import { Store } from "@weirmq/client/store";
import type { Dialer } from "@weirmq/client/transport";
import type { PublishForm } from "@weirmq/client/views/Publisher";
import { Disposable, type ExtensionContext } from "vscode";
import { type Profile, DEFAULT_TLS } from "./model";
import { normalizeAddress, prepareDialer } from "./network/dial";
import { SavedList } from "./storage";

export class Connections {
  /** Neither the profiles nor `store` hold secrets. `withSecrets` adds them. */
  readonly profiles: SavedList<Profile, { password: string; passphrase: string }>;
  readonly store = new Store();
  /** By profile id: the contents of its publish form. */
  readonly publishForms = new Map<string, PublishForm>();
  readonly #dialers = new Map<string, Dialer>();
  /** By profile id: the revision that its present or last connection was made with. */
  readonly #connectedRevisions = new Map<string, string | undefined>();
  readonly #manager = new ConnectionManager(
    (id) => (settings, events) => (this.#dialers.get(id) as Dialer)(settings, events),
    (update) => this.#report(update),
  );

  constructor(context: ExtensionContext) {
    this.profiles = new SavedList(context, "profiles");
    // Another window may delete a profile that is connected here.
    const dropDeleted = () => {
      const deleted = this.store.all().filter(({ id }) => !this.profiles.get(id));
      deleted.forEach(({ id }) => this.#manager.dispatch(id, { type: "remove" }));
    };
    context.subscriptions.push(this.profiles.onChange(dropDeleted));
  }

  onChange(listener: () => void): Disposable {
    return Disposable.from(new Disposable(this.store.listen(listener)), this.profiles.onChange(listener));
  }

  async withSecrets(id: string): Promise<Profile> {
    const { password = "", passphrase = "" } = await this.profiles.secrets(id);
    const profile = this.profiles.get(id);
    if (!profile) throw new Error("This connection has been deleted.");
    return { ...profile, settings: { ...profile.settings, password }, tls: { ...profile.tls, passphrase } };
  }

  /** Whether its settings have been saved since its present or last connection was made. */
  isOutdated(id: string): boolean {
    return (
      this.#connectedRevisions.has(id) && this.#connectedRevisions.get(id) !== this.profiles.get(id)?.revision
    );
  }

  async save(profile: Profile): Promise<void> {
    const { password, url, ...settings } = withoutLoginInAddress(profile.settings);
    const { passphrase, ...tls } = profile.tls;
    const { subscriptions } = this.profiles.get(profile.id) ?? profile;
    await this.profiles.put(
      {
        ...profile,
        revision: randomHex(8),
        subscriptions,
        settings: { ...settings, url: normalizeAddress(url), password: "" },
        tls: { ...tls, passphrase: "" },
      },
      { password, passphrase },
    );
  }

  async delete(id: string): Promise<void> {
    this.#manager.dispatch(id, { type: "remove" });
    this.#dialers.delete(id);
    this.#connectedRevisions.delete(id);
    this.publishForms.delete(id);
    await this.profiles.delete(id);
  }

  async connect(id: string): Promise<void> {
    const { settings, tls, subscriptions, revision } = await this.withSecrets(id);
    this.#dialers.set(id, await prepareDialer(settings.url, tls));
    this.#connectedRevisions.set(id, revision);
    this.#manager.dispatch(id, { type: "connect", settings, subscriptions });
  }

  /** The saved subscriptions change only here, one at a time, and never with what a broker answers. */
  async dispatch(id: string, action: Action): Promise<void> {
    this.#manager.dispatch(id, action);
    if (action.type === "subscribe") await this.#saveSubscription(id, action.filter.filter, action.filter);
    if (action.type === "unsubscribe") await this.#saveSubscription(id, action.filter);
  }

  dispose(): void {
    this.#manager.removeAll();
  }

  async #saveSubscription(id: string, filter: string, request?: SubscriptionRequest): Promise<void> {
    const profile = this.profiles.get(id);
    if (!profile) return;
    const others = profile.subscriptions.filter((other) => other.filter !== filter);
    await this.profiles.put({ ...profile, subscriptions: request ? [...others, request] : others });
  }

  #report(update: ConnectionUpdate): void {
    if (update.status) update.status.settings.password = "";
    this.store.apply(update);
  }
}

export function newProfile(overrides: Partial<Profile["settings"]>): Profile {
  const settings = newSettings({ clientId: `vscode-${randomHex(4)}`, ...overrides });
  return { id: randomHex(8), settings, tls: DEFAULT_TLS, subscriptions: [] };
}
