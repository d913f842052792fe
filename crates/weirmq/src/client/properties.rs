//! MQTT 5 properties from the command line.

use weirmq_codec::{Kind, PacketType, Property, PropertyList, Value, Version};

use crate::WrongCall;

/// The packets that `-D` can add properties to.
#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Connect,
    Will,
    Publish,
    Subscribe,
    Disconnect,
}

impl Command {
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

/// A property list for each [`Command`].
pub struct Lists {
    version: Version,
    lists: [PropertyList; 5],
}

impl Lists {
    /// Reads the words of each `-D COMMAND PROPERTY VALUE...`.
    pub fn parse(version: Version, mut words: &[String]) -> Result<Self, WrongCall> {
        let mut lists = Self { version, lists: Default::default() };
        while let [command, name, rest @ ..] = words {
            let known = Command::NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(command));
            let unknown = || {
                WrongCall(format!(
                    "-D takes connect, will, publish, subscribe or disconnect, not {command:?}"
                ))
            };
            let command = known.ok_or_else(unknown)?.1;
            let fitting = || Property::ALL.iter().copied().filter(|&property| command.takes(property));
            let property =
                fitting().find(|&property| flag_name(property) == name.to_lowercase()).ok_or_else(|| {
                    WrongCall(format!(
                        "{name:?} is not one of {}",
                        fitting().map(flag_name).collect::<Vec<_>>().join(", ")
                    ))
                })?;
            let count = if property.kind() == Kind::Pair { 2 } else { 1 };
            let (values, rest) = rest
                .split_at_checked(count)
                .ok_or_else(|| WrongCall(format!("{name} needs {count} value(s)")))?;
            lists.add(command, property, &values.iter().map(String::as_str).collect::<Vec<_>>())?;
            words = rest;
        }
        if words.is_empty() { Ok(lists) } else { Err(WrongCall("-D was given one value too many".into())) }
    }

    /// Adds a property if its flag was given.
    pub fn add_flag(
        &mut self,
        command: Command,
        property: Property,
        value: Option<impl ToString>,
    ) -> Result<(), WrongCall> {
        value.map_or(Ok(()), |value| self.add(command, property, &[&value.to_string()]))
    }

    /// Adds a property from its one value as text, or from two for a user property.
    pub fn add(&mut self, command: Command, property: Property, values: &[&str]) -> Result<(), WrongCall> {
        let wrong = |why: &str| WrongCall(format!("{property} {why}"));
        let list = &mut self.lists[command as usize];
        if self.version != Version::V5 {
            return Err(wrong("needs MQTT 5; leave out -V"));
        }
        if property != Property::User && list.properties().get(property).is_some() {
            return Err(wrong("is given twice"));
        }
        if values.iter().any(|value| super::field(value).is_err()) {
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

    pub fn of(&self, command: Command) -> weirmq_codec::Properties<'_> {
        self.lists[command as usize].properties()
    }
}

/// Such as `message-expiry-interval`.
fn flag_name(property: Property) -> String {
    property.name().to_lowercase().replace(' ', "-")
}
