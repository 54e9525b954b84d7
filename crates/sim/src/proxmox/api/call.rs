//! What a handler gets and gives.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use crate::proxmox::Section;
use crate::proxmox::access::Caller;

pub type Reply = Result<Value, Error>;
pub type Rows = Result<Vec<Value>, Error>;

/// Handlers see only parameters that have passed validation.
#[derive(Clone)]
pub struct Call {
    pub caller: Caller,
    /// The host that took the connection.
    pub entry: String,
    pub parameters: Section,
}

#[derive(Debug)]
pub struct Error {
    pub status: u16,
    pub message: String,
    pub fields: Section,
    /// How many seconds pass before it is sent.
    pub delay: u32,
}

impl Call {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name) == Some("1")
    }

    pub fn host(&self) -> &str {
        self.text("node")
    }

    pub fn vmid(&self) -> u32 {
        self.number("vmid").unwrap_or_default()
    }

    pub fn check_digest(&self, digest: &str, error: &str) -> Result<(), String> {
        // Perl takes both an empty digest and `0` for none.
        if ["", "0", digest].contains(&self.text("digest")) {
            Ok(())
        } else {
            Err(error.to_owned())
        }
    }
}

impl Error {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            fields: Section::new(),
            delay: match status {
                401 | 595 => 3,
                596 => 30,
                _ => 0,
            },
        }
    }

    pub fn after(self, delay: u32) -> Self {
        Self { delay, ..self }
    }

    pub fn field(name: &str, error: impl Into<String>) -> Self {
        Self::fields([(name.to_owned(), error.into())].into())
    }

    pub fn fields(fields: Section) -> Self {
        Self {
            fields,
            ..Self::new(400, "Parameter verification failed.")
        }
    }
}

/// Whatever a handler dies of is a 500.
impl From<String> for Error {
    fn from(message: String) -> Self {
        Self::new(500, message)
    }
}

impl From<&str> for Error {
    fn from(message: &str) -> Self {
        Self::new(500, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.status, self.message)?;
        self.fields
            .iter()
            .try_for_each(|(name, error)| write!(f, " {name}: {}", error.trim_end()))
    }
}

/// One object with the fields of another on top.
pub fn merged(mut base: Value, more: Value) -> Value {
    if let (Some(base), Value::Object(more)) = (base.as_object_mut(), more) {
        base.extend(more);
    }
    base
}
