//! One value under AES-256-GCM: `ENC[AES256_GCM,data:…,iv:…,tag:…,type:…]`.

use aes_gcm::aead::consts::U32;
use aes_gcm::aead::{Aead, Payload};
use aes_gcm::aes::Aes256;
use aes_gcm::{AesGcm, KeyInit};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use zeroize::Zeroizing;

use super::number;
use super::tree::Item;
use kedge_base::yaml::{Kind, Scalar};

pub const PREFIX: &str = "ENC[AES256_GCM,";
const TAG_BYTES: usize = 16;

/// The key of one file's values.
pub struct DataKey(Zeroizing<[u8; 32]>);

/// A value's bytes as they are encrypted and hashed, and the name of its type.
pub struct Plain {
    pub bytes: Zeroizing<Vec<u8>>,
    pub type_name: &'static str,
}

pub struct Ciphertext<'a> {
    sealed: Vec<u8>,
    nonce: [u8; 32],
    type_name: &'a str,
}

impl DataKey {
    pub fn generate() -> Self {
        Self(Zeroizing::new(rand::random()))
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Some(Self(Zeroizing::new(bytes.try_into().ok()?)))
    }

    pub fn expose(&self) -> &[u8] {
        &*self.0
    }

    fn cipher(&self) -> AesGcm<Aes256, U32> {
        AesGcm::new((&*self.0).into())
    }

    /// `place` is authenticated too, so that the value cannot be moved.
    pub fn encrypt(&self, plain: &Plain, place: &str) -> String {
        let nonce: [u8; 32] = rand::random();
        let payload = Payload {
            msg: &plain.bytes,
            aad: place.as_bytes(),
        };
        let sealed = self
            .cipher()
            .encrypt(&nonce.into(), payload)
            .expect("a value is far below GCM's 64 GiB");
        let (data, tag) = sealed.split_at(sealed.len() - TAG_BYTES);
        let [data, iv, tag] = [data, &nonce, tag].map(|part| BASE64_STANDARD.encode(part));
        format!(
            "{PREFIX}data:{data},iv:{iv},tag:{tag},type:{}]",
            plain.type_name
        )
    }

    pub fn decrypt(&self, ciphertext: &Ciphertext, place: &str) -> Option<Item> {
        let payload = Payload {
            msg: &ciphertext.sealed,
            aad: place.as_bytes(),
        };
        let bytes = Zeroizing::new(
            self.cipher()
                .decrypt(&ciphertext.nonce.into(), payload)
                .ok()?,
        );
        match (str::from_utf8(&bytes), ciphertext.type_name) {
            (Ok(text), type_name) => typed(text, type_name),
            (Err(_), "str" | "bytes") => Some(Item::Bytes(bytes)),
            (Err(_), "comment") => Some(Item::comment(String::from_utf8_lossy(&bytes), false)),
            (Err(_), _) => None,
        }
    }
}

impl<'a> Ciphertext<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (data, rest) = text
            .strip_prefix(PREFIX)?
            .strip_prefix("data:")?
            .split_once(",iv:")?;
        let (iv, rest) = rest.split_once(",tag:")?;
        let (tag, rest) = rest.split_once(",type:")?;
        let (type_name, _) = rest.rsplit_once(']')?;
        let [data, iv, tag] = [data, iv, tag].map(|part| BASE64_STANDARD.decode(part).ok());
        Some(Self {
            sealed: [data?, tag?].concat(),
            nonce: iv?.try_into().ok()?,
            type_name,
        })
    }

    /// A value of the same type, for use without the key.
    pub fn placeholder(&self) -> Option<Item> {
        let text = match self.type_name {
            "int" => "1",
            "float" => "1.5",
            "bool" => "False",
            "time" => "1970-01-01T00:00:00Z",
            _ => "encrypted",
        };
        typed(text, self.type_name)
    }
}

fn typed(text: &str, type_name: &str) -> Option<Item> {
    let scalar = match (type_name, text) {
        ("str" | "bytes", _) => Scalar::new(text, Kind::Str),
        ("int", _) => Scalar::new(text.parse::<i64>().ok()?.to_string(), Kind::Int),
        ("float", _) => float(text.parse().ok()?),
        ("bool", "True" | "true" | "TRUE" | "t" | "T" | "1") => Scalar::new("true", Kind::Bool),
        ("bool", "False" | "false" | "FALSE" | "f" | "F" | "0") => Scalar::new("false", Kind::Bool),
        ("time", _) => Scalar::new(number::time(text)?, Kind::Time),
        ("comment", _) => return Some(Item::comment(text, false)),
        _ => return None,
    };
    Some(Item::Scalar(scalar))
}

/// sops prints 3.0 as `3`, which readers take for a whole number. Only -0 must stay a float, to
/// keep its sign.
pub fn float(value: f64) -> Scalar {
    match number::yaml_float(value) {
        text if text == "-0" => Scalar::new(text, Kind::Float),
        text => Scalar::plain(text),
    }
}

impl Plain {
    pub fn text(text: &str) -> Self {
        Self {
            bytes: Zeroizing::new(text.into()),
            type_name: "str",
        }
    }

    pub fn of(scalar: &Scalar) -> Self {
        let formatted = match scalar.kind() {
            Kind::Bool => scalar
                .as_bool()
                .map(|flag| ("bool", if flag { "True" } else { "False" }.to_owned())),
            Kind::Int => scalar
                .as_int()
                .and_then(|int| i64::try_from(int).ok())
                .map(|int| ("int", int.to_string())),
            Kind::Float => scalar
                .as_float()
                .map(|float| ("float", number::hashed_float(float))),
            Kind::Time => number::time(scalar.text()).map(|time| ("time", time)),
            Kind::Str | Kind::Null => None,
        };
        match formatted {
            Some((type_name, text)) => Self {
                bytes: Zeroizing::new(text.into()),
                type_name,
            },
            None => Self::text(scalar.text()),
        }
    }
}
