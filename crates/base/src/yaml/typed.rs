use std::borrow::Cow;
use std::fmt;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Expected, IntoDeserializer, Unexpected, Visitor,
};

use super::{Kind, Node, Value, yaml11_boolean};
use crate::problem::Problem;

const MAX_PROBLEMS: usize = 50;

/// Reads a node into a Rust type. Errors give the line and the key, and never quote a value of the
/// wrong type.
pub fn typed<T: DeserializeOwned>(node: &Node) -> Result<T, Problem> {
    T::deserialize(Typed(node)).map_err(|mismatch| mismatch.explain(node))
}

/// Finds every faulty key, by taking each out and reading again. Gives what is left, if that can be
/// read.
pub fn typed_rest<T: DeserializeOwned>(node: &Node) -> (Option<T>, Vec<Problem>) {
    let mut rest = Cow::Borrowed(node);
    let mut problems = Vec::new();
    let mut taken = Vec::<Vec<String>>::new();
    while taken.len() < MAX_PROBLEMS {
        let mismatch = match T::deserialize(Typed(&rest)) {
            Ok(value) => return (Some(value), problems),
            Err(mismatch) => mismatch,
        };
        let path: Vec<_> = mismatch
            .path
            .iter()
            .chain(&mismatch.unknown)
            .cloned()
            .collect();
        // A key is no longer missed once it, or a misspelling of it, has been taken out.
        let is_follow_on = mismatch.is_missing && taken.iter().any(|gone| gone.starts_with(&path));
        if !is_follow_on {
            problems.push(mismatch.explain(node));
        }
        if !take_out(rest.to_mut(), &path) {
            break;
        }
        taken.push(path);
    }
    (None, problems)
}

/// A value that can only be on or off, in YAML's words or Proxmox's.
pub fn boolean(text: &str) -> Option<bool> {
    match &*text.to_lowercase() {
        "true" | "1" => Some(true),
        "false" | "0" => Some(false),
        word => yaml11_boolean(word),
    }
}

/// A path does not say which item of a list it means, so the whole list goes.
fn take_out(node: &mut Node, path: &[String]) -> bool {
    let Some((map, (key, rest))) = node.as_map_mut().zip(path.split_first()) else {
        return false;
    };
    map.get_mut(key).is_some_and(|inner| take_out(inner, rest)) || map.shift_remove(key).is_some()
}

#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
struct Mismatch {
    problem: Problem,
    path: Vec<String>,
    /// The key that the map at `path` should not have, or that it lacks one.
    unknown: Option<String>,
    is_missing: bool,
}

impl From<Problem> for Mismatch {
    fn from(problem: Problem) -> Self {
        Self {
            problem,
            path: Vec::new(),
            unknown: None,
            is_missing: false,
        }
    }
}

impl Mismatch {
    fn explain(self, root: &Node) -> Problem {
        let Self {
            mut problem, path, ..
        } = self;
        if !path.is_empty() {
            problem.message = format!("{}: {}", path.join("."), problem.message);
        }
        problem.at_line(root.line)
    }

    fn at_line(self, line: u32) -> Self {
        Self {
            problem: self.problem.at_line(line),
            ..self
        }
    }

    fn among(message: String, typed: &str, known: &[&str]) -> Self {
        Problem::new(message)
            .hint(format!("use one of: {}", known.join(", ")))
            .suggest(typed, known.to_vec())
            .into()
    }
}

impl de::Error for Mismatch {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Problem::new(message.to_string()).into()
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(_) => "a boolean",
            Unexpected::Signed(_) | Unexpected::Unsigned(_) => "a whole number",
            Unexpected::Float(_) => "a decimal number",
            Unexpected::Seq => "a list",
            Unexpected::Map => "a map",
            Unexpected::Unit => "nothing",
            _ => "text",
        };
        let expected = match expected.to_string() {
            name if name.starts_with("struct ") => "a map".into(),
            name if ["u8", "u16", "u32", "u64", "usize"].contains(&name.as_str()) => {
                "a whole number".into()
            }
            name if name.starts_with("a nonzero ") => "a whole number".into(),
            name if name == "a boolean" => "true or false".into(),
            name => name
                .replace("a sequence", "a list")
                .replace("a string", "text"),
        };
        let problem = Problem::new(format!("expected {expected}, found {found}"));
        match (&*expected, found) {
            ("a whole number", "text") => problem.hint("write only digits, without quotes").into(),
            _ => problem.into(),
        }
    }

    fn invalid_value(_: Unexpected, _: &dyn Expected) -> Self {
        Self::custom("the value is out of range")
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self {
            unknown: Some(key.to_owned()),
            ..Self::among(format!("unknown key `{key}`"), key, known)
        }
    }

    fn unknown_variant(word: &str, known: &'static [&'static str]) -> Self {
        Self::among("unknown choice".into(), word, known)
    }

    fn missing_field(key: &'static str) -> Self {
        Self {
            is_missing: true,
            ..Self::custom(format!("the key `{key}` is missing"))
        }
    }
}

#[derive(Clone, Copy)]
struct Typed<'a>(&'a Node);

impl<'de> de::Deserializer<'de> for Typed<'de> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match &self.0.value {
            Value::List(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(Typed))),
            Value::Map(map) => visitor.visit_map(Entries {
                rest: map.iter(),
                current: None,
            }),
            Value::Scalar(scalar) => match (scalar.as_bool(), scalar.as_int(), scalar.as_float()) {
                (Some(flag), ..) => visitor.visit_bool(flag),
                (_, Some(int), _) if int < 0 => visitor.visit_i64(int as i64),
                (_, Some(int), _) => visitor.visit_u64(int as u64),
                (.., Some(float)) => visitor.visit_f64(float),
                _ if scalar.kind() == Kind::Null => visitor.visit_unit(),
                _ => visitor.visit_str(scalar.text()),
            },
        }
        .map_err(|error| error.at_line(self.0.line))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.0.as_text().and_then(boolean) {
            Some(flag) => visitor.visit_bool(flag),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.0.as_text() {
            Some(text) => visitor.visit_str(text),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        if self.0.is_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    /// A key whose entries are all commented out is left with nothing, and means an empty list or
    /// map.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        if self.0.is_null() {
            return visitor.visit_seq(SeqDeserializer::new(std::iter::empty::<Typed>()));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match &self.0.value {
            // serde would fill a struct from a list, by position.
            Value::List(_) => Err(de::Error::invalid_type(Unexpected::Seq, &visitor)),
            _ if self.0.is_null() => {
                visitor.visit_map(MapDeserializer::new(std::iter::empty::<(Typed, Typed)>()))
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        self.deserialize_map(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        visitor.visit_newtype_struct(self)
    }

    /// Choices are words in lower case; `Control-Plane` is taken for `controlplane`.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        choices: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        let bare = |word: &str| word.to_lowercase().replace(['-', '_', ' '], "");
        let typed = self.0.as_text().unwrap_or_default();
        let choice = choices
            .iter()
            .find(|choice| bare(choice) == bare(typed))
            .unwrap_or(&typed);
        visitor.visit_enum(choice.into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct
        identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Mismatch> for Typed<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

struct Entries<'a> {
    rest: indexmap::map::Iter<'a, String, Node>,
    current: Option<(&'a String, &'a Node)>,
}

impl<'de> de::MapAccess<'de> for Entries<'de> {
    type Error = Mismatch;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Mismatch> {
        self.current = self.rest.next();
        let Some((key, node)) = self.current else {
            return Ok(None);
        };
        seed.deserialize(key.as_str().into_deserializer())
            .map(Some)
            .map_err(|error: Mismatch| error.at_line(node.line))
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Mismatch> {
        let (key, node) = self.current.expect("serde asks for a key before its value");
        seed.deserialize(Typed(node)).map_err(|mut error| {
            error.path.insert(0, key.clone());
            error.at_line(node.line)
        })
    }
}
