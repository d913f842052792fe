//! The text of each mail. It is plain text, and the only words of a user's in it are names, which have no spaces.

use bytesize::ByteSize;
use weirmq_registry::QuotaNotice;

use crate::Api;

pub(crate) fn send_verification(api: &Api, address: &str, account: &str, secret: &str) {
    let site = api.site.read();
    let text = format!(
        "Someone has given this address for the account {account} at {}.\n\n\
         If that account is yours, confirm the address within 24 hours:\n\n{}\n\n\
         If it is not, ignore this mail.\n",
        site.url,
        site.link("verify-email", secret)
    );
    api.outbox.send(address, "Confirm your e-mail address", text);
}

pub(crate) fn send_password_reset(api: &Api, address: &str, account: &str, secret: &str) {
    let site = api.site.read();
    let text = format!(
        "Someone has asked to reset the password of your account {account} at {}.\n\n\
         This link sets a new one. It works once, within an hour:\n\n{}\n\n\
         If you did not ask for it, ignore this mail. Your password stays as it is.\n",
        site.url,
        site.link("reset-password", secret)
    );
    api.outbox.send(address, "Reset your password", text);
}

pub fn send_quota_notice(api: &Api, notice: &QuotaNotice) {
    let QuotaNotice { broker, plan, quota, used, limit, recipients } = notice;
    let amount = |number: u64| match *quota {
        "monthly_traffic" | "max_storage" => ByteSize(number).to_string(),
        _ => number.to_string(),
    };
    let consequence = if *quota == "monthly_traffic" {
        "At the limit, publishes and subscriptions are refused until the month ends (UTC) or the plan is changed."
    } else {
        "At the limit, more is refused until some is freed or the plan is changed."
    };
    let subject =
        format!("The broker {broker} {} its {quota}", if used < limit { "is near" } else { "has reached" });
    let text = format!(
        "The broker {broker} has used {} of the {} that its plan {plan} allows ({quota}).\n\
         {consequence}\n\n{}/brokers/{broker}\n",
        amount(*used),
        amount(*limit),
        api.site.read().url
    );
    for address in recipients {
        api.outbox.send(address, &subject, text.clone());
    }
}

pub fn send_acme_failure(api: &Api, address: &str, why: &str) {
    let text = format!(
        "The server at {} could not get a certificate:\n\n{why}\n\n\
         It keeps any that it has, and tries again. A reload makes it try at once.\n",
        api.site.read().url
    );
    api.outbox.send(address, "A certificate could not be issued", text);
}
