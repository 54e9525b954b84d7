//! What a scalar or a key means to each program that reads YAML.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_saphyr::granit_parser::{Options, ScalarStyle, Tag, options};
use zeroize::Zeroizing;

use super::{Kind, Node, Scalar, yaml11_boolean};
use crate::problem::Problem;

const STANDARD_TAGS: &str = "tag:yaml.org,2002:";

/// Which program's YAML rules to follow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flavor {
    /// The standard's, for kedge's own files.
    Usual,
    /// `<<` is an ordinary key.
    Sops,
    /// As talosctl and talhelper.
    Talos,
    /// As helm and kubectl: `yes` and `off` are booleans, keys are typed too, and `<<` overrides
    /// the keys above it.
    Kubernetes,
    /// Likewise for what a chart has rendered, which nobody can mend: nothing is refused that helm
    /// lets pass.
    Rendered,
}

impl Flavor {
    pub(super) fn is_go(self) -> bool {
        self == Self::Talos || self.is_kubernetes()
    }

    pub(super) fn is_kubernetes(self) -> bool {
        matches!(self, Self::Kubernetes | Self::Rendered)
    }

    pub(super) fn options(self) -> Options {
        options! {
            emit_comments: false,
            // Kubernetes reads line by line, and ends the last line itself.
            block_scalar_eof_without_line_feed: self == Self::Talos,
            bom_inside_document_as_content: self == Self::Rendered,
        }
    }

    pub(super) fn scalar(
        self,
        text: &str,
        style: ScalarStyle,
        tag: Option<&Tag>,
    ) -> Result<Scalar, Problem> {
        let is_plain = matches!(style, ScalarStyle::Plain { .. });
        let is_typed = match tag {
            Some(tag) if self.is_go() && (self.is_kubernetes() || tag.original() != "!") => {
                return self.tagged(text, tag);
            }
            _ => tag
                .and_then(Tag::core_suffix)
                .map_or(is_plain, |name| name != "str"),
        };
        if is_typed {
            Ok(self.typed(text))
        } else {
            Ok(Scalar::new(text, Kind::Str))
        }
    }

    fn typed(self, text: &str) -> Scalar {
        match yaml11_boolean(text) {
            Some(flag) if self.is_kubernetes() => Scalar::new(flag.to_string(), Kind::Bool),
            _ => Scalar::plain(text),
        }
    }

    /// To Go, a tag that it does not know makes text.
    fn tagged(self, text: &str, tag: &Tag) -> Result<Scalar, Problem> {
        let name = tag.suffix_in_namespace(STANDARD_TAGS).unwrap_or_default();
        let scalar = self.typed(text);
        match (&*name, scalar.kind()) {
            ("binary", _) => self.binary(text),
            ("null", Kind::Null)
            | ("bool", Kind::Bool)
            | ("int", Kind::Int)
            | ("float", Kind::Float)
            | ("timestamp", Kind::Time) => Ok(scalar),
            ("float", Kind::Int) if self == Self::Talos => Ok(scalar),
            ("float", Kind::Int) if let Some(int) = scalar.as_int() => {
                Ok(Scalar::plain(format!("{int}.0")))
            }
            ("null" | "bool" | "int" | "float" | "timestamp", _) => Err(Problem::new(format!(
                "has a value that does not fit its tag `!!{name}`"
            ))),
            _ => Ok(Scalar::new(text, Kind::Str)),
        }
    }

    fn binary(self, text: &str) -> Result<Scalar, Problem> {
        let bytes = BASE64_STANDARD
            .decode(Zeroizing::new(text.replace(['\r', '\n'], "")))
            .map(Zeroizing::new)
            .map_err(|_| Problem::new("has a `!!binary` value that is not base64"))?;
        if self == Self::Talos && str::from_utf8(&bytes).is_err() {
            return Err(Problem::new(
                "has a `!!binary` value that is not UTF-8 text",
            ));
        }
        // As Go's JSON does, each byte that is not UTF-8 is replaced.
        let mut decoded = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            decoded.push_str(chunk.valid());
            decoded.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
        }
        Ok(Scalar::new(decoded, Kind::Str))
    }

    /// Kubernetes types a key like any value, and then spells it anew for JSON.
    pub(super) fn key(self, key: &Node) -> Result<String, Problem> {
        let not_text = || Problem::new("has a key that is not text");
        let scalar = key.as_scalar().ok_or_else(not_text)?;
        if !self.is_kubernetes() {
            return Ok(scalar.text().to_owned());
        }
        let spelt = match scalar.kind() {
            Kind::Str | Kind::Time => Some(scalar.text().to_owned()),
            Kind::Bool => scalar.as_bool().map(|flag| flag.to_string()),
            Kind::Int => scalar
                .as_int()
                .filter(|int| i64::try_from(*int).is_ok())
                .map(|int| int.to_string()),
            Kind::Float => scalar.as_float().map(|float| go_float(float as f32)),
            Kind::Null => None,
        };
        spelt.ok_or_else(|| not_text().hint("put it in quotes"))
    }

    /// What JSON cannot hold would turn into null.
    pub(super) fn check_value(self, value: &Node) -> Result<(), Problem> {
        let float = value.as_scalar().and_then(Scalar::as_float);
        if self == Self::Kubernetes && float.is_some_and(|float| !float.is_finite()) {
            let problem = Problem::new("has `.inf` or `.nan`, which JSON cannot hold");
            return Err(problem.at_line(value.line).hint("put it in quotes"));
        }
        Ok(())
    }
}

/// A scalar after Go has read it and written it again: where text is wanted, `1.10` gives `1.1`.
pub fn respell(node: &mut Node) {
    let Some(scalar) = node.as_scalar() else {
        return;
    };
    let spelt = match (scalar.as_bool(), scalar.as_int(), scalar.as_float()) {
        (Some(flag), ..) => flag.to_string(),
        (_, Some(int), _) => int.to_string(),
        (.., Some(float)) if float.fract() == 0.0 && float.abs() < 1e18 => float.to_string(),
        (.., Some(float)) => go_float(float),
        _ if scalar.kind() == Kind::Time
            && let Ok(date) = scalar.text().parse::<chrono::NaiveDate>() =>
        {
            format!("{date}T00:00:00Z")
        }
        _ => return,
    };
    node.value = Node::from(Scalar::plain(spelt)).value;
}

/// Go's shortest `%g`, with YAML's words for what is no number.
fn go_float(float: impl std::fmt::LowerExp + ToString) -> String {
    let scientific = format!("{float:e}");
    let Some((digits, exponent)) = scientific.split_once('e') else {
        return scientific.replace("inf", ".inf").replace("NaN", ".nan");
    };
    match exponent.parse::<i32>() {
        Ok(exponent) if !(-4..6).contains(&exponent) => {
            format!("{digits}e{exponent:+03}")
        }
        _ => float.to_string(),
    }
}
