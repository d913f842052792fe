//! Connecting to PostgreSQL, with a URL as libpq reads it.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::config::{ChannelBinding, SslMode};
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{CancelToken, Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;
use weirmq_outbound::{ClientTls, Dialler, Reach, Socket, describe_error};

use crate::settings::{Checked, Settings, invalid, parse_url};
use crate::status::Failure;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct PostgresServer {
    host: String,
    port: u16,
    config: Config,
    tls: ClientTls,
    reach: Reach,
}

/// It does the connection's I/O, and ends with the reason why that has closed.
pub(super) type Driver = AbortOnDropHandle<String>;

type Tls = <MakeRustlsConnect as MakeTlsConnect<Socket>>::TlsConnect;

impl PostgresServer {
    pub fn new(settings: &Settings, reach: Reach) -> Checked<Self> {
        let url = parse_url("url", &settings.url)?;
        if !matches!(url.scheme(), "postgres" | "postgresql") {
            return Err(invalid("url", "give a URL such as postgres://user@host:5432/database"));
        }
        let decode = |text: &str| {
            Some(percent_decode_str(text).decode_utf8_lossy().into_owned()).filter(|text| !text.is_empty())
        };
        let mut user = settings.username.clone().or(decode(url.username()));
        let mut config = Config::new();
        config.application_name("weirmq");
        if let Some(database) = decode(url.path().trim_start_matches('/')) {
            config.dbname(database);
        }
        if let Some(password) = &settings.password {
            config.password(password);
        }
        let mut is_verified = settings.ca.is_some();
        config.ssl_mode(if is_verified { SslMode::Require } else { SslMode::Prefer });
        for (name, value) in url.query_pairs() {
            match (&*name, &*value) {
                ("sslmode", "disable" | "prefer") if settings.ca.is_some() => {
                    return Err(invalid("url", "with a ca, the sslmode must be require or verify-full"));
                }
                ("sslmode", "disable") => config.ssl_mode(SslMode::Disable),
                ("sslmode", "prefer") => config.ssl_mode(SslMode::Prefer),
                ("sslmode", "require") => config.ssl_mode(SslMode::Require),
                ("sslmode", "verify-ca" | "verify-full") => {
                    is_verified = true;
                    config.ssl_mode(SslMode::Require)
                }
                ("channel_binding", "disable") => config.channel_binding(ChannelBinding::Disable),
                ("channel_binding", "prefer") => config.channel_binding(ChannelBinding::Prefer),
                ("channel_binding", "require") => config.channel_binding(ChannelBinding::Require),
                ("user", _) => config.user(&*user.insert(value.into())),
                ("dbname", _) => config.dbname(value),
                ("options", _) => config.options(value),
                ("application_name", _) => config.application_name(value),
                _ => {
                    let known = "sslmode (disable, prefer, require, verify-ca or verify-full), channel_binding, user, dbname, options \
                                 and application_name";
                    return Err(invalid(
                        "url",
                        format_args!("its parameter {name:?} is not usable; there are {known}"),
                    ));
                }
            };
        }
        config
            .user(user.ok_or_else(|| invalid("url", "name the user, as in postgres://user@host/database"))?);
        let tls = settings.client_tls()?;
        Ok(Self {
            host: url.host_str().unwrap_or_default().into(),
            port: url.port().unwrap_or(5432),
            config,
            tls: if is_verified { tls } else { tls.without_verification() },
            reach,
        })
    }

    pub async fn connect(&self, dialler: &Dialler) -> Result<(Client, Driver), Failure> {
        let connecting = async {
            let (socket, tls) = self.dial(dialler).await?;
            let (client, connection) =
                self.config.connect_raw(socket, tls).await.map_err(|error| describe(&error))?;
            let closed = async {
                connection.await.err().map_or("PostgreSQL has closed".into(), |error| describe(&error))
            };
            Ok((client, AbortOnDropHandle::new(tokio::spawn(closed))))
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connecting)
            .await
            .map_err(|_| "PostgreSQL has not answered within 10 s")?
    }

    /// Closing the connection would not end a statement that waits for a lock.
    pub async fn cancel(&self, dialler: &Dialler, token: CancelToken) -> Result<(), Failure> {
        let (socket, tls) = self.dial(dialler).await?;
        Ok(tokio::time::timeout(CONNECT_TIMEOUT, token.cancel_query_raw(socket, tls)).await??)
    }

    async fn dial(&self, dialler: &Dialler) -> Result<(Socket, Tls), Failure> {
        let socket = dialler.connect(&self.host, self.port, &self.reach).await?;
        let mut connector = MakeRustlsConnect::new(self.tls.config());
        let name = self.host.trim_matches(['[', ']']);
        Ok((socket, MakeTlsConnect::<Socket>::make_tls_connect(&mut connector, name)?))
    }
}

pub(super) fn describe(error: &tokio_postgres::Error) -> String {
    match error.as_db_error() {
        Some(error) => format!("PostgreSQL says: {} ({})", error.message(), error.code().code()),
        None => describe_error(error),
    }
}
