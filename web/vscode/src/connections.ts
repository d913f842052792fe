/** The saved profiles, and their connections. */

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
import { prepareDialer, splitLogin } from "./network/dial";
import { SavedList } from "./storage";

export class Connections {
  /** Neither the profiles nor `store` hold secrets. `withSecrets` adds them. */
  readonly profiles: SavedList<Profile, { password: string; passphrase: string }>;
  readonly store = new Store();
  /** By profile id: the contents of its publish form. */
  readonly publishForms = new Map<string, PublishForm>();
  readonly #dialers = new Map<string, Dialer>();
  readonly #manager = new ConnectionManager(
    (id) => (settings, events) => (this.#dialers.get(id) as Dialer)(settings, events),
    (update) => this.#report(update),
  );

  constructor(context: ExtensionContext) {
    this.profiles = new SavedList(context, "profiles");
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

  async save(profile: Profile): Promise<void> {
    const { password, ...settings } = { ...profile.settings, ...splitLogin(profile.settings.url) };
    const { passphrase, ...tls } = profile.tls;
    const { subscriptions } = this.profiles.get(profile.id) ?? profile;
    await this.profiles.put(
      { ...profile, subscriptions, settings: { ...settings, password: "" }, tls: { ...tls, passphrase: "" } },
      { password, passphrase },
    );
  }

  async delete(id: string): Promise<void> {
    this.#manager.dispatch(id, { type: "remove" });
    this.#dialers.delete(id);
    this.publishForms.delete(id);
    await this.profiles.delete(id);
  }

  async connect(id: string): Promise<void> {
    const { settings, tls, subscriptions } = await this.withSecrets(id);
    this.#dialers.set(id, await prepareDialer(settings.url, tls));
    this.#manager.dispatch(id, {
      type: "connect",
      settings,
      subscriptions: this.store.get(id) ? undefined : subscriptions,
    });
  }

  dispatch(id: string, action: Action): void {
    this.#manager.dispatch(id, action);
  }

  dispose(): void {
    this.#manager.removeAll();
  }

  #report(update: ConnectionUpdate): void {
    const { id, status } = update;
    if (status) status.settings.password = "";
    this.store.apply(update);
    const profile = this.profiles.get(id);
    if (!status || !profile) return;
    const subscriptions = status.subscriptions
      .filter(({ outcome }) => outcome?.ok !== false)
      .map((filter): SubscriptionRequest & { outcome: undefined } => ({ ...filter, outcome: undefined }));
    if (JSON.stringify(subscriptions) !== JSON.stringify(profile.subscriptions)) {
      void this.profiles.put({ ...profile, subscriptions });
    }
  }
}

export function newProfile(overrides: Partial<Profile["settings"]>): Profile {
  const settings = newSettings({ clientId: `vscode-${randomHex(4)}`, ...overrides });
  return { id: randomHex(8), settings, tls: DEFAULT_TLS, subscriptions: [] };
}
