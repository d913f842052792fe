//! Who may connect.

mod auth;
mod limits;
mod origin;
mod rates;
mod refusal_fix;
mod refusal_log;
mod sockets;

pub(crate) use self::auth::{AuthCallback, AuthTicket};
pub use self::auth::{
    AuthRequest, AuthResult, AuthService, Authenticated, ChosenClientId, ConnectionSource, ReauthCallback,
};
pub use self::limits::{AddressLimiter, AddressLimits};
pub use self::origin::{AllowedOrigins, Origin, OriginPolicy, is_loopback};
pub use self::rates::KeyedRates;
pub use self::refusal_fix::fix_for_refusal;
pub(crate) use self::refusal_log::RefusalLog;
pub use self::sockets::{OpenSockets, SocketTicket};
