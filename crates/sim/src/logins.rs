//! The simulated server's stand-in for authentication.

use std::sync::Arc;
use std::time::Duration;

use weirmq_engine::{
    Action, CertificateId, ConnectRequest, CredentialId, Effect, Login, Principal, Rule, RuleList, Subject,
};

/// Each is written like `allow publish a/#`.
pub(crate) fn parse_rules(rules: &[&str]) -> RuleList {
    let rule = |text: &&str| {
        let [effect, action, filter] = text.split(' ').collect::<Vec<_>>()[..] else {
            panic!("three words: {text}")
        };
        let effect = if effect == "allow" { Effect::Allow } else { Effect::Deny };
        let action = match action {
            "publish" => Action::Publish,
            "subscribe" => Action::Subscribe,
            _ => Action::All,
        };
        Rule::new(effect, action, filter).expect("a valid rule")
    };
    rules.iter().map(rule).collect()
}

/// A username that is a number is the id of a credential or, if the password is a token, of an authenticator.
pub(crate) fn log_in(request: &ConnectRequest) -> Login {
    let id = CredentialId(request.username.as_ref().and_then(|name| name.parse().ok()).unwrap_or(0));
    let by_token = request.password.as_ref().and_then(|token| read_token(id, token));
    by_token.unwrap_or(Login { principal: Principal::Credential(id), ..Login::ANONYMOUS })
}

/// A token is `SUBJECT,SECONDS`, and then any rules, each after a comma. Its subject has one certificate, whose id
/// is 16 times the subject's first byte.
pub(crate) fn read_token(authenticator: CredentialId, token: &[u8]) -> Option<Login> {
    let parts = Vec::from_iter(str::from_utf8(token).ok()?.split(','));
    let [name, seconds, rules @ ..] = &parts[..] else { return None };
    let subject = Subject {
        authenticator,
        name: (*name).into(),
        rules: (!rules.is_empty()).then(|| parse_rules(rules)),
        certificates: [CertificateId([token[0]; 16])].into(),
    };
    let lifetime = Some(Duration::from_secs(seconds.parse().ok()?));
    Some(Login { principal: Principal::Subject(Arc::new(subject)), generation: 0, lifetime })
}
