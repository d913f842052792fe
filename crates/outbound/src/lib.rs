//! Connections to the addresses that users configure. Every one of them goes through the [`Dialler`].
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! | Module | Contents |
//! |---|---|
//! | `addresses` | Which addresses are public |
//! | `dialler` | Resolving a host, checking its addresses, and connecting |
//! | `tls` | The client's end of TLS |
//! | `web` | HTTP requests |
//! | `mail` | Sending mail through the operator's SMTP server, which needs no check of its address |

mod addresses;
mod dialler;
mod mail;
mod tls;
mod web;

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

pub use self::dialler::{DialError, Dialler, Reach, Socket};
pub use self::mail::{MailSecurity, MailServer, MailSettings, Outbox, parse_email_address};
pub use self::tls::{ClientTls, Stream};
pub use self::web::{HttpClient, HttpError, parse_headers, parse_web_url};

/// The most threads of one runtime. Outbound work waits far more than it computes.
const MAX_THREADS: usize = 4;

/// The runtime of hooks and of fetching keys. Its threads start at the first use, and last as long as the process.
pub fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| new_runtime("outbound"));
    &RUNTIME
}

pub fn new_runtime(thread_name: &str) -> Runtime {
    let threads =
        std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, MAX_THREADS));
    let built =
        Builder::new_multi_thread().worker_threads(threads).thread_name(thread_name).enable_all().build();
    built.expect("a thread can be started")
}

/// An error with all its causes, in one line.
pub fn describe_error(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
