//! MQTT 5 properties from the command line.

use weirmq_codec::{Kind, PacketType, Property, PropertyList, Value, Version};

use crate::CommandLineError;

/// What `-D` can add properties to: a packet, or the will.
#[derive(Clone, Copy, PartialEq)]
pub enum PropertyTarget {
    Connect,
    Will,
    Publish,
    Subscribe,
    Disconnect,
}

impl PropertyTarget {
    const NAMES: [(&str, Self); 5] = [
        ("connect", Self::Connect),
        ("will", Self::Will),
        ("publish", Self::Publish),
        ("subscribe", Self::Subscribe),
        ("disconnect", Self::Disconnect),
    ];

    fn takes(self, property: Property) -> bool {
        match self {
            Self::Connect => property.belongs_to(PacketType::Connect),
            Self::Will => property.belongs_to_will(),
            Self::Publish => property.belongs_to(PacketType::Publish) && property != Property::SubscriptionId,
            Self::Subscribe => property.belongs_to(PacketType::Subscribe),
            Self::Disconnect => property.belongs_to(PacketType::Disconnect),
        }
    }
}

/// A property list for each [`PropertyTarget`].
pub struct PropertyLists {
    version: Version,
    lists: [PropertyList; 5],
}

impl PropertyLists {
    /// Reads the words of each `-D COMMAND PROPERTY VALUE...`.
    pub fn parse(version: Version, mut words: &[String]) -> Result<Self, CommandLineError> {
        let mut lists = Self { version, lists: Default::default() };
        while let [target, name, rest @ ..] = words {
            let known = PropertyTarget::NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(target));
            let unknown = || {
                CommandLineError(format!(
                    "-D takes connect, will, publish, subscribe or disconnect, not {target:?}"
                ))
            };
            let target = known.ok_or_else(unknown)?.1;
            let allowed = || Property::ALL.iter().copied().filter(|&property| target.takes(property));
            let property =
                allowed().find(|&property| flag_name(property) == name.to_lowercase()).ok_or_else(|| {
                    CommandLineError(format!(
                        "{name:?} is not one of {}",
                        allowed().map(flag_name).collect::<Vec<_>>().join(", ")
                    ))
                })?;
            let count = if property.kind() == Kind::Pair { 2 } else { 1 };
            let (values, rest) = rest
                .split_at_checked(count)
                .ok_or_else(|| CommandLineError(format!("{name} needs {count} value(s)")))?;
            lists.add(target, property, &values.iter().map(String::as_str).collect::<Vec<_>>())?;
            words = rest;
        }
        if words.is_empty() {
            Ok(lists)
        } else {
            Err(CommandLineError("-D was given one value too many".into()))
        }
    }

    /// Adds a property if its flag was given.
    pub fn add_flag(
        &mut self,
        target: PropertyTarget,
        property: Property,
        value: Option<impl ToString>,
    ) -> Result<(), CommandLineError> {
        value.map_or(Ok(()), |value| self.add(target, property, &[&value.to_string()]))
    }

    /// Adds a property from its one value as text, or from two for a user property.
    pub fn add(
        &mut self,
        target: PropertyTarget,
        property: Property,
        values: &[&str],
    ) -> Result<(), CommandLineError> {
        let wrong = |why: &str| CommandLineError(format!("{property} {why}"));
        let list = &mut self.lists[target as usize];
        if self.version != Version::V5 {
            return Err(wrong("needs MQTT 5; leave out -V"));
        }
        if property != Property::User && list.properties().get(property).is_some() {
            return Err(wrong("is given twice"));
        }
        if values.iter().any(|value| super::parse_field(value).is_err()) {
            return Err(wrong("is longer than 65,535 bytes"));
        }
        let value = match property.kind() {
            Kind::Text => Value::Text(values[0]),
            Kind::Binary => Value::Binary(values[0].as_bytes()),
            Kind::Pair => Value::Pair(values[0], values[1]),
            _ => {
                let range = property.range();
                let number = values[0].parse().ok().filter(|number| range.contains(number));
                Value::Number(number.ok_or_else(|| {
                    wrong(&format!("takes a number from {} to {}", range.start(), range.end()))
                })?)
            }
        };
        list.push(property, value);
        Ok(())
    }

    pub fn of(&self, target: PropertyTarget) -> weirmq_codec::Properties<'_> {
        self.lists[target as usize].properties()
    }
}

/// Such as `message-expiry-interval`.
fn flag_name(property: Property) -> String {
    property.name().to_lowercase().replace(' ', "-")
}
