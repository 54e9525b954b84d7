use std::fmt;
use std::sync::{Arc, LazyLock};

use regex::Regex;
use zeroize::Zeroizing;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Null,
    Bool,
    Int,
    Float,
    Time,
    Str,
}

/// Any scalar may be a decrypted secret, so none prints its text and all are wiped with their last copy.
#[derive(Clone)]
pub struct Scalar {
    text: Arc<Zeroizing<String>>,
    kind: Kind,
    is_plain: bool,
}

static FLOAT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?$")
        .expect("a constant pattern")
});
static TIME: LazyLock<Regex> = LazyLock::new(|| {
    let clock = r"[0-9]{1,2}:[0-9]{1,2}:[0-9]{1,2}(\.[0-9]+)?";
    Regex::new(&format!(r"^[0-9]{{4}}-[0-9]{{1,2}}-[0-9]{{1,2}}([Tt]{clock}(Z|[-+][0-9]{{2}}:[0-9]{{2}})| {clock})?$"))
        .expect("a constant pattern")
});

impl Scalar {
    pub fn new(text: impl Into<String>, kind: Kind) -> Self {
        Self {
            text: Arc::new(Zeroizing::new(text.into())),
            kind,
            is_plain: false,
        }
    }

    /// A scalar written without quotes, whose type follows from its text.
    pub fn plain(text: impl Into<String>) -> Self {
        let text = text.into();
        let kind = resolve(&text);
        Self {
            is_plain: true,
            ..Self::new(text, kind)
        }
    }

    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    /// The text as written, whatever the type.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn as_bool(&self) -> Option<bool> {
        (self.kind == Kind::Bool).then(|| self.text.eq_ignore_ascii_case("true"))
    }

    pub fn as_int(&self) -> Option<i128> {
        if self.kind == Kind::Int {
            integer(&self.text)
        } else {
            None
        }
    }

    pub fn as_float(&self) -> Option<f64> {
        match self.kind {
            Kind::Int => self.as_int().map(|int| int as f64),
            Kind::Float => float(&self.text),
            _ => None,
        }
    }
}

pub(super) fn resolve(text: &str) -> Kind {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Kind::Null,
        "true" | "True" | "TRUE" | "false" | "False" | "FALSE" => Kind::Bool,
        _ if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => Kind::Str,
        _ if integer(text).is_some() => Kind::Int,
        _ if TIME.is_match(text) => Kind::Time,
        _ if float(text).is_some() => Kind::Float,
        _ => Kind::Str,
    }
}

fn integer(text: &str) -> Option<i128> {
    let digits = text.replace('_', "").to_ascii_lowercase();
    let (sign, digits) = match digits.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, digits.strip_prefix('+').unwrap_or(&digits)),
    };
    let (radix, digits) = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)]
        .into_iter()
        .find_map(|(prefix, radix)| {
            Some((
                radix,
                digits
                    .strip_prefix(prefix)
                    .filter(|rest| !rest.is_empty())?,
            ))
        })
        .unwrap_or((10, digits));
    if digits.starts_with('+') {
        return None;
    }
    let magnitude = u64::from_str_radix(digits, radix).ok()?;
    Some(sign * i128::from(magnitude)).filter(|value| *value >= i128::from(i64::MIN))
}

fn float(text: &str) -> Option<f64> {
    match text {
        ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => Some(f64::INFINITY),
        "-.inf" | "-.Inf" | "-.INF" => Some(f64::NEG_INFINITY),
        ".nan" | ".NaN" | ".NAN" => Some(f64::NAN),
        _ => {
            let digits = text.replace('_', "");
            if !FLOAT.is_match(&digits) {
                return None;
            }
            digits.parse().ok().filter(|value: &f64| value.is_finite())
        }
    }
}

/// Equal in meaning: `0x10` equals `16`, but not `"16"`.
impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind
            && (Arc::ptr_eq(&self.text, &other.text)
                || self.text == other.text
                || match self.kind {
                    Kind::Null => true,
                    Kind::Bool => self.as_bool() == other.as_bool(),
                    Kind::Int => self.as_int() == other.as_int(),
                    Kind::Float => self.as_float() == other.as_float(),
                    Kind::Time | Kind::Str => false,
                })
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{:?}>", self.kind)
    }
}

/// The words that only YAML 1.1 takes for booleans.
pub fn yaml11_boolean(text: &str) -> Option<bool> {
    match text {
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Some(true),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => Some(false),
        _ => None,
    }
}
