//! Values that are checked as they are read.

use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use url::Url;

/// A DNS label in lower case.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Label(pub String);

impl TryFrom<String> for Label {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let allowed = text
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        let valid = allowed
            && (1..=63).contains(&text.len())
            && !text.starts_with('-')
            && !text.ends_with('-');
        if valid {
            Ok(Self(text))
        } else {
            Err("a name has up to 63 lower-case letters, digits and inner hyphens")
        }
    }
}

impl std::str::FromStr for Label {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.to_owned().try_into()
    }
}

/// The name of something in Proxmox, which goes into URLs and option strings.
#[derive(Deserialize, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub struct Identifier(pub String);

impl TryFrom<String> for Identifier {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let allowed = text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        let valid = allowed && !text.is_empty() && !text.starts_with(['-', '.']);
        if valid {
            Ok(Self(text))
        } else {
            Err("expected one word of letters, digits, `-`, `_` and `.`")
        }
    }
}

#[derive(Debug, Deserialize, Clone, Copy)]
#[serde(try_from = "String")]
pub struct HumanDuration(pub Duration);

impl TryFrom<String> for HumanDuration {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let duration = humantime::parse_duration(&text)
            .map_err(|_| "expected a duration with its unit, such as 90s or 3h")?;
        if duration.as_secs() <= 366 * 86_400 {
            Ok(Self(duration))
        } else {
            Err("a duration is at most a year")
        }
    }
}

/// A number of units of 2^SHIFT bytes, given bare or with a binary unit. As in Proxmox, `G` and `GB` are binary too.
#[derive(Debug, Deserialize, Clone, Copy)]
#[serde(try_from = "String")]
pub struct Size<const SHIFT: u32>(pub u64);

impl<const SHIFT: u32> TryFrom<String> for Size<SHIFT> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let shift = match unit
            .to_lowercase()
            .trim_end_matches('b')
            .trim_end_matches('i')
        {
            "" if unit.is_empty() => Some(SHIFT),
            "m" => Some(20),
            "g" => Some(30),
            "t" => Some(40),
            _ => None,
        };
        let number = number.trim().parse::<f64>().ok();
        let units = number
            .zip(shift)
            .map(|(number, shift)| number * 2f64.powi(shift as i32 - SHIFT as i32));
        let unit = if SHIFT == 20 { "MiB" } else { "GiB" };
        (units
            .filter(|units| units.fract() == 0.0 && (1.0..1e9).contains(units))
            .map(|units| Self(units as u64)))
        .ok_or_else(|| format!("expected a whole number of {unit}, or a size such as 8GiB"))
    }
}

/// A key that takes one value for short, or a map or list in full.
pub enum Shorthand<S, F> {
    Short(S),
    Full(F),
}

impl<S, F> Shorthand<S, F> {
    pub fn full(&self) -> Option<&F> {
        match self {
            Self::Short(_) => None,
            Self::Full(full) => Some(full),
        }
    }
}

impl<T> Shorthand<T, Vec<T>> {
    pub fn all(&self) -> &[T] {
        match self {
            Self::Short(one) => std::slice::from_ref(one),
            Self::Full(all) => all,
        }
    }
}

/// serde's `untagged` would replace each error with one that names neither line nor cause.
impl<'de, S: TryFrom<String, Error: fmt::Display>, F: Deserialize<'de>> Deserialize<'de>
    for Shorthand<S, F>
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(EitherForm(PhantomData))
    }
}

struct EitherForm<S, F>(PhantomData<(S, F)>);

impl<'de, S: TryFrom<String, Error: fmt::Display>, F: Deserialize<'de>> Visitor<'de>
    for EitherForm<S, F>
{
    type Value = Shorthand<S, F>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        S::try_from(text.to_owned())
            .map(Shorthand::Short)
            .map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        F::deserialize(MapAccessDeserializer::new(map)).map(Shorthand::Full)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        F::deserialize(SeqAccessDeserializer::new(items)).map(Shorthand::Full)
    }
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(try_from = "String")]
pub struct Boolean(pub bool);

impl TryFrom<String> for Boolean {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        kedge_base::yaml::boolean(&text)
            .map(Self)
            .ok_or("expected true or false")
    }
}

/// A whole number from `LEAST` to `MOST`.
#[derive(Deserialize, Clone, Copy)]
#[serde(try_from = "String")]
pub struct Within<const LEAST: u32, const MOST: u32>(pub u32);

impl<const LEAST: u32, const MOST: u32> TryFrom<String> for Within<LEAST, MOST> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text
            .parse()
            .ok()
            .filter(|number| (LEAST..=MOST).contains(number));
        number
            .map(Self)
            .ok_or_else(|| format!("expected a whole number from {LEAST} to {MOST}"))
    }
}

/// In capitals and with colons, however it was typed.
#[derive(Deserialize, Clone)]
#[serde(try_from = "String")]
pub struct Mac(pub String);

impl TryFrom<String> for Mac {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match hex::decode(text.replace([':', '-', '.'], "")).as_deref() {
            Ok(bytes @ [first, _, _, _, _, _]) if first & 1 == 0 => Ok(Self(
                bytes
                    .iter()
                    .map(|byte| format!("{byte:02X}"))
                    .collect::<Vec<_>>()
                    .join(":"),
            )),
            _ => Err("expected a unicast MAC address, such as BC:24:11:00:00:01"),
        }
    }
}

/// An address, or a word such as `dhcp` for one that the network gives.
#[derive(Deserialize, Clone, Copy)]
#[serde(try_from = "String", bound = "T: std::str::FromStr")]
pub enum Addressing<T> {
    Fixed(T),
    Dhcp,
    Auto,
}

impl<T: std::str::FromStr> TryFrom<String> for Addressing<T> {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.to_lowercase().as_str() {
            "dhcp" => Ok(Self::Dhcp),
            "auto" | "slaac" => Ok(Self::Auto),
            text => text
                .parse()
                .map(Self::Fixed)
                .map_err(|_| match text.parse::<IpAddr>() {
                    Ok(address) if address.is_ipv4() => {
                        "expected an address with its prefix length, as in 192.0.2.5/24"
                    }
                    Ok(_) => "expected an address with its prefix length, as in 2001:db8::5/64",
                    Err(_) if text.contains('/') => {
                        "expected `dhcp` or an address; a node's `ip` has no prefix length"
                    }
                    Err(_) => "expected `dhcp` or an address",
                }),
        }
    }
}

impl<T: Copy> Addressing<T> {
    pub fn fixed(self) -> Option<T> {
        match self {
            Self::Fixed(address) => Some(address),
            Self::Dhcp | Self::Auto => None,
        }
    }
}

/// IPv4 addresses from the first to the last.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct AddressRange(pub RangeInclusive<std::net::Ipv4Addr>);

impl TryFrom<String> for AddressRange {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (first, last) = text.split_once(['-', '–']).unwrap_or((&text, &text));
        let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
        let range = ends
            .map(|(first, last)| first..=last)
            .filter(|range| !range.is_empty());
        range
            .map(Self)
            .ok_or("expected the first and the last address, as in 192.0.2.21-192.0.2.39")
    }
}

/// A host for `ssh`. As a URL, nothing in it can be taken for an option.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Destination(pub Url);

impl TryFrom<String> for Destination {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text
            .trim()
            .trim_start_matches("ssh://")
            .trim_end_matches('/');
        let is_plain = text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.@:[]".contains(&byte))
            && !text
                .split('@')
                .any(|part| part.is_empty() || part.starts_with('-'));
        let url = Url::parse(&format!("ssh://{text}"))
            .ok()
            .filter(|url| is_plain && url.password().is_none());
        url.map(Self)
            .ok_or("expected HOST, USER@HOST or USER@HOST:PORT")
    }
}

/// The Kubernetes API's URL. One with a scheme stays exactly as typed, since live configs are compared with it.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Endpoint(pub String);

impl TryFrom<String> for Endpoint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = match text.trim() {
            text if text.contains("://") => text.to_owned(),
            text if text.contains(':') => format!("https://{text}"),
            host => format!("https://{host}:6443"),
        };
        let is_valid =
            Url::parse(&text).is_ok_and(|url| url.scheme() == "https" && url.username().is_empty());
        if is_valid {
            Ok(Self(text))
        } else {
            Err("expected an HTTPS URL, such as https://k8s.example:6443")
        }
    }
}
