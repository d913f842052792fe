import type { ApiError } from "@weirmq/client/api";
import { date } from "@weirmq/client/format";
import { Empty, Notice, Sentence } from "@weirmq/client/ui/Text";
import { CloudOff, Compass, LoaderCircle } from "lucide-react";
import { type ReactNode, useEffect } from "react";
import { Link } from "wouter";

export function useTitle(title: string): void {
  useEffect(() => {
    document.title = `${title} \u00B7 WeirMQ`;
  }, [title]);
}

/** The page's heading, which is also the document's title. */
export function Title({ title, about }: { title: string; about?: ReactNode }) {
  useTitle(title);
  return (
    <div>
      <h1>{title}</h1>
      {about && <p className="muted">{about}</p>}
    </div>
  );
}

export function PageHead({
  title,
  about,
  children,
}: {
  title: string;
  about?: ReactNode;
  children?: ReactNode;
}) {
  return (
    <div className="row spread">
      <Title title={title} about={about} />
      {children}
    </div>
  );
}

export function Card({
  title,
  about,
  actions,
  children,
}: {
  title: string;
  about?: ReactNode;
  actions?: ReactNode;
  children?: ReactNode;
}) {
  return (
    <section className="card stack" aria-label={title}>
      <div className="row spread">
        <div className="heading">
          <h2>{title}</h2>
          {about && <p className="muted">{about}</p>}
        </div>
        {actions}
      </div>
      {children}
    </section>
  );
}

interface Read<T> {
  data?: T;
  error: ApiError | null;
  dataUpdatedAt: number;
  refetch: () => unknown;
}

/** Shows a query's data, its error or a spinner. Stale data stays visible, with a warning. */
export function Loaded<T>({
  read,
  missing,
  children,
}: {
  read: Read<T>;
  missing?: ReactNode;
  children: (data: T) => ReactNode;
}) {
  const { data, error } = read;
  if (error?.status === 404 && missing) return missing;
  if (data !== undefined && error?.status !== 400) {
    return (
      <>
        {error && (
          <Notice tone="warn">{`${error.message} What you see may be out of date. It is from ${date(read.dataUpdatedAt)}.`}</Notice>
        )}
        {children(data)}
      </>
    );
  }
  if (!error) {
    return (
      <div className="empty loading" role="status" aria-label="Loading">
        <LoaderCircle className="spin" />
      </div>
    );
  }
  if (error.status === 400) return <Notice tone="bad">{error.message}</Notice>;
  return (
    <Empty icon={<CloudOff />} title="This cannot be shown">
      <p role="alert">
        <Sentence>{error.message}</Sentence>
      </p>
      <button onClick={() => read.refetch()}>Try again</button>
    </Empty>
  );
}

export function NotFound({ title = "There is no such page" }: { title?: string }) {
  return (
    <Empty icon={<Compass />} title={title}>
      <Link href="~/" className="button">
        Go to your brokers
      </Link>
    </Empty>
  );
}
