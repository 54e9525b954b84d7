//! Scalars that Talos parses, and the one form in which it writes each back.

use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use regex::Regex;
use zeroize::Zeroizing;

use crate::Feature;
use kedge_base::yaml::{Node, Scalar};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Address,
    Base64,
    /// A size that is written back in decimal units, or as a number.
    ByteCount,
    Duration,
    /// A CEL expression, which only a node checks.
    Expression,
    Mac,
    /// Text whose leading blank lines are dropped.
    Manifest,
    Mode,
    Ports,
    Prefix,
    /// A size or a percentage.
    Share,
    Size,
    Socket,
    /// A routing table.
    Table,
    Url,
}

const FORMATS: [(&str, Format, &str); 15] = [
    ("address", Format::Address, "an IP address"),
    ("base64", Format::Base64, "base64"),
    ("bytecount", Format::ByteCount, "a size such as 10GB"),
    (
        "duration",
        Format::Duration,
        "a duration such as 90s or 1h30m",
    ),
    ("expression", Format::Expression, "an expression"),
    (
        "mac",
        Format::Mac,
        "hex digits in pairs, such as 2e:3c:4d:5e:6f:70",
    ),
    ("manifest", Format::Manifest, "text"),
    (
        "mode",
        Format::Mode,
        "a file mode such as 0o644, without quotes",
    ),
    (
        "ports",
        Format::Ports,
        "a port, or a range such as 2379-2380",
    ),
    (
        "prefix",
        Format::Prefix,
        "an address with its prefix length, such as 192.0.2.0/24",
    ),
    (
        "share",
        Format::Share,
        "a size such as 10GiB, or a percentage",
    ),
    ("size", Format::Size, "a size such as 10GiB"),
    ("socket", Format::Socket, "an IP address and a port"),
    (
        "table",
        Format::Table,
        "a routing table: 1 to 252, default, main or local",
    ),
    ("url", Format::Url, "a URL"),
];

impl Format {
    pub fn named(name: &str) -> Option<Self> {
        FORMATS
            .iter()
            .find(|entry| entry.0 == name)
            .map(|entry| entry.1)
    }

    pub fn expected(self) -> &'static str {
        FORMATS
            .iter()
            .find(|entry| entry.1 == self)
            .map_or("text", |entry| entry.2)
    }

    /// For a way of writing a value that older releases cannot read.
    pub fn needs(self, text: &str) -> Option<Feature> {
        match self {
            Self::Share | Self::Size if text.starts_with('-') => Some(Feature::NegativeSizes),
            Self::Share if text.ends_with('%') => Some(Feature::RelativeSizes),
            _ => None,
        }
    }

    pub fn zero(self) -> Node {
        match self {
            Self::Duration => Node::string("0s"),
            Self::Table => Node::string("unspec"),
            Self::ByteCount => Node::string("0 B"),
            Self::Mode => Scalar::plain("0o0").into(),
            _ => Node::string(""),
        }
    }

    /// The value as Talos would write it, or `None` if Talos would refuse it.
    pub fn normalise(self, scalar: &Scalar) -> Option<Node> {
        let text = scalar.text();
        let normal = match self {
            Self::Mode => {
                return Some(
                    Scalar::plain(format!("0o{:o}", u32::try_from(scalar.as_int()?).ok()?)).into(),
                );
            }
            Self::Ports => return ports(scalar),
            Self::ByteCount => return bytes(text).map(byte_count),
            Self::Duration => duration_text(nanoseconds(text)?),
            Self::Table => {
                let is_number = text.parse().is_ok_and(|number: u8| {
                    (1..=252).contains(&number) && number.to_string() == text
                });
                Some(text.to_lowercase()).filter(|name| {
                    is_number || ["unspec", "default", "main", "local"].contains(&name.as_str())
                })?
            }
            _ if text.is_empty() => String::new(),
            Self::Address => text.parse::<IpAddr>().ok()?.to_string(),
            Self::Prefix => text.parse::<IpNet>().ok()?.to_string(),
            Self::Socket => text.parse::<SocketAddr>().ok()?.to_string(),
            Self::Base64 => {
                let joined = Zeroizing::new(text.replace(['\r', '\n'], ""));
                BASE64_STANDARD.encode(Zeroizing::new(BASE64_STANDARD.decode(&joined).ok()?))
            }
            Self::Mac => {
                let octets = hex::decode(text.replace(':', "")).ok()?;
                octets
                    .iter()
                    .map(|octet| format!("{octet:02x}"))
                    .collect::<Vec<_>>()
                    .join(":")
            }
            Self::Manifest => text
                .trim_start_matches(['\t', '\n', '\x0b', '\x0c', '\r'])
                .to_owned(),
            Self::Share if text.ends_with('%') => {
                let percent: f64 = text
                    .strip_suffix('%')?
                    .trim_start_matches('-')
                    .parse()
                    .ok()?;
                (0.0..=100.0).contains(&percent).then(|| text.to_owned())?
            }
            Self::Share | Self::Size => {
                bytes(text.strip_prefix('-').unwrap_or(text)).map(|_| text.to_owned())?
            }
            Self::Expression | Self::Url => text.to_owned(),
        };
        Some(Node::string(normal))
    }
}

fn ports(scalar: &Scalar) -> Option<Node> {
    let (low, high): (u16, u16) = match scalar.as_int() {
        Some(port) => (port.try_into().ok()?, port.try_into().ok()?),
        None => scalar
            .text()
            .split_once('-')
            .and_then(|(low, high)| Some((low.parse().ok()?, high.parse().ok()?)))?,
    };
    Some(if low == high {
        Scalar::plain(low.to_string()).into()
    } else {
        Node::string(format!("{low}-{high}"))
    })
}

const UNITS: &str = "kmgtpe";

fn bytes(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && !".,".contains(c))
            .unwrap_or(text.len()),
    );
    let unit = unit.trim().to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (base, unit) = unit
        .strip_suffix('i')
        .filter(|unit| !unit.is_empty())
        .map_or((1000.0, unit), |unit| (1024.0, unit));
    let power = match unit.len() {
        0 => 0,
        1 => UNITS.find(unit)? + 1,
        _ => return None,
    };
    let size = number.replace(',', "").parse::<f64>().ok()? * f64::powi(base, power as i32);
    (size < u64::MAX as f64).then_some(size as u64)
}

/// Two significant digits and a unit where that loses nothing.
fn byte_count(size: u64) -> Node {
    let power = size.max(1).ilog10() / 3;
    let value = size as f64 / 1000f64.powi(power as i32);
    let unit = ["B", "kB", "MB", "GB", "TB", "PB", "EB"][power as usize];
    let text = format!("{value:.*} {unit}", usize::from(size >= 10 && value < 10.0));
    if size.is_multiple_of(1000) && bytes(&text) == Some(size) {
        Node::string(text)
    } else {
        Scalar::plain(size.to_string()).into()
    }
}

const SECOND: i64 = 1_000_000_000;

static SPAN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h)").expect("a constant pattern")
});

/// Reads a duration as Go does.
fn nanoseconds(text: &str) -> Option<i64> {
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let mut total = 0i64;
    loop {
        let (span, [number, unit]) = SPAN.captures(rest)?.extract();
        let unit = match unit {
            "h" => 3600 * SECOND,
            "m" => 60 * SECOND,
            "s" => SECOND,
            "ms" => 1_000_000,
            "ns" => 1,
            _ => 1000,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let fraction = (format!("0.{fraction}0").parse::<f64>().ok()? * unit as f64).round() as i64;
        let whole = format!("0{whole}").parse::<i64>().ok()?.checked_mul(unit)?;
        total = total.checked_add(whole)?.checked_add(fraction)?;
        rest = &rest[span.len()..];
        if rest.is_empty() {
            return Some(if text.starts_with('-') { -total } else { total });
        }
    }
}

/// Writes a duration as Go does.
fn duration_text(nanoseconds: i64) -> String {
    let decimal = |value: i64, unit: i64| {
        let text = format!(
            "{}.{:02$}",
            value / unit,
            value % unit,
            unit.ilog10() as usize
        );
        text.trim_end_matches('0').trim_end_matches('.').to_owned()
    };
    let sign = if nanoseconds < 0 { "-" } else { "" };
    let span = nanoseconds.abs();
    let minutes = span / (60 * SECOND);
    let seconds = decimal(span % (60 * SECOND), SECOND);
    match span {
        0 => "0s".to_owned(),
        ..1000 => format!("{sign}{span}ns"),
        1000..1_000_000 => format!("{sign}{}µs", decimal(span, 1000)),
        1_000_000..SECOND => format!("{sign}{}ms", decimal(span, 1_000_000)),
        _ if minutes == 0 => format!("{sign}{seconds}s"),
        _ if minutes < 60 => format!("{sign}{minutes}m{seconds}s"),
        _ => format!("{sign}{}h{}m{seconds}s", minutes / 60, minutes % 60),
    }
}
