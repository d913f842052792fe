//! Where and when a message was published. A connector's copy of a message begins with properties that say so.
//! **They are part of a stored format:** see `docs/formats.md`.

use std::borrow::Cow;

use weirmq_codec::topic::DisallowedCharacter;
use weirmq_codec::{Properties, Property, PropertyList, QoS, Value};

/// This Subscription Identifier comes first. No publisher can forge it, as no message may come with one.
const MARKER: u32 = 0x7F;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Provenance<'a> {
    /// Nanoseconds since 1970, right to the millisecond. The rest makes it differ between a broker's messages.
    pub unix_nanos: u64,
    /// Its id in the log, which tells messages apart even if the clock is set back.
    pub serial: u64,
    /// As it was published.
    pub qos: QoS,
    /// An operator's is empty.
    pub client_id: &'a str,
}

impl<'a> Provenance<'a> {
    pub(crate) fn write(&self, list: &mut PropertyList) {
        let Self { unix_nanos, serial, qos, client_id } = *self;
        // A client id may have a non-character, and a property may not.
        let client_id: Cow<str> = match DisallowedCharacter::find(client_id) {
            Some(_) => client_id.escape_default().to_string().into(),
            None => client_id.into(),
        };
        let numbers = format!("{}{unix_nanos:016x}{serial:x}", qos as u8);
        list.push(Property::SubscriptionId, MARKER).push(Property::User, Value::Pair(&numbers, &client_id));
    }

    /// From the properties of a PUBLISH to a connector. It also gives the publisher's own, with the Message Expiry
    /// Interval. A retained message that is replayed has no provenance.
    pub fn read(properties: Properties<'a>) -> (Option<Self>, PropertyList) {
        let mut provenance = None;
        let mut own = PropertyList::default();
        let mut all = properties.split();
        while let Some((property, one)) = all.next() {
            if property != Property::SubscriptionId {
                own.append(one);
            } else if one.number(property) == Some(MARKER) {
                provenance = all.next().and_then(|(_, next)| Self::parse(next.get(Property::User)?));
            }
        }
        (provenance, own)
    }

    fn parse(value: Value<'a>) -> Option<Self> {
        let Value::Pair(numbers, client_id) = value else { return None };
        let number = |digits: Option<&str>| u64::from_str_radix(digits?, 16).ok();
        Some(Self {
            qos: QoS::new(number(numbers.get(..1))? as u8)?,
            unix_nanos: number(numbers.get(1..17))?,
            serial: number(numbers.get(17..))?,
            client_id,
        })
    }
}

#[test]
fn it_is_read_back_and_a_copy_of_it_among_the_user_properties_is_not() {
    let real = Provenance { unix_nanos: 7, serial: 128, qos: QoS::ExactlyOnce, client_id: "pump" };
    let mut forged = PropertyList::default();
    forged.push(Property::User, Value::Pair("1000000000000000101", "forger"));
    let mut list = PropertyList::default();
    real.write(&mut list);
    list.append(forged.properties());
    let (read, own) = Provenance::read(list.properties());
    assert_eq!((read, own.properties()), (Some(real), forged.properties()));
    assert_eq!(Provenance::read(forged.properties()).0, None);
}
