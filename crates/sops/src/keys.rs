//! age identities and recipients, native or SSH.

use std::fmt;
use std::io::{self, Read, Write};
use std::sync::Arc;

use age::armor::{ArmoredReader, ArmoredWriter, Format};
use age::secrecy::ExposeSecret;
pub use age::stream::StreamWriter as Encrypting;
use age::{DecryptError, Decryptor, Encryptor, pq, ssh, x25519};
use secrecy::SecretString;
use zeroize::Zeroizing;

use kedge_base::problem::Problem;

#[derive(Clone, Default)]
pub struct Keys(Vec<Key>);

#[derive(Clone)]
struct Key {
    identity: Arc<dyn age::Identity + Send + Sync>,
    recipient: String,
}

impl Keys {
    /// A file from `age-keygen`, with any number of keys, or one SSH private key.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let text = text.trim_start_matches('\u{feff}').trim_start();
        if text.starts_with("-----BEGIN AGE") || text.starts_with("age-encryption.org/") {
            return Err(needs_passphrase());
        }
        if text.starts_with("-----BEGIN") {
            return Ok(Self(vec![ssh_key(text)?]));
        }
        let lines = (1..)
            .zip(text.lines())
            .filter(|(_, line)| !line.trim_start().starts_with('#'));
        let words = lines
            .flat_map(|(number, line)| line.split_whitespace().map(move |word| (number, word)));
        let keys =
            words.map(|(line, word)| native_key(word).map_err(|problem| problem.at_line(line)));
        Ok(Self(keys.collect::<Result<_, _>>()?))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The public halves.
    pub fn recipients(&self) -> Vec<String> {
        self.0.iter().map(|key| key.recipient.clone()).collect()
    }

    pub fn extend(&mut self, other: Keys) {
        for key in other.0 {
            if self.0.iter().all(|known| known.recipient != key.recipient) {
                self.0.push(key);
            }
        }
    }

    /// Opens a plain age file. Damage past the header shows as an error from the reader.
    pub fn decrypt_stream<R: Read>(&self, encrypted: R) -> Result<impl Read + use<R>, Problem> {
        let identities = self
            .0
            .iter()
            .map(|key| &*key.identity as &dyn age::Identity);
        Decryptor::new(encrypted)
            .and_then(|file| file.decrypt(identities))
            .map_err(|error| match error {
                DecryptError::NoMatchingKeys => {
                    Problem::new("is not encrypted to any key that was found")
                }
                error => Problem::new(format!("is not an intact age file: {error}")),
            })
    }

    /// The data key, or the share of it, in one recipient's `enc` field.
    pub(super) fn unwrap(&self, armored: &str) -> Option<Zeroizing<Vec<u8>>> {
        const ROOM: usize = 64;
        let mut secret = Zeroizing::new(Vec::with_capacity(2 * ROOM));
        let reader = self
            .decrypt_stream(ArmoredReader::new(armored.trim_start().as_bytes()))
            .ok()?;
        reader.take(ROOM as u64).read_to_end(&mut secret).ok()?;
        Some(secret)
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} keys>", self.0.len())
    }
}

fn native_key(word: &str) -> Result<Key, Problem> {
    if let Ok(identity) = word.parse::<x25519::Identity>() {
        Ok(Key {
            recipient: identity.to_public().to_string(),
            identity: Arc::new(identity),
        })
    } else if let Ok(identity) = word.parse::<pq::Identity>() {
        Ok(Key {
            recipient: identity.to_public().to_string(),
            identity: Arc::new(identity),
        })
    } else if word.starts_with("AGE-PLUGIN-") {
        Err(
            Problem::new("holds a key for an age plugin, which kedge does not run")
                .hint("use a key from `age-keygen`"),
        )
    } else if word.starts_with("age1") || word.starts_with("ssh-") {
        Err(Problem::new(
            "holds a public key where the private key is needed",
        ))
    } else {
        Err(Problem::new("is not an age key")
            .hint("a key from `age-keygen` starts with AGE-SECRET-KEY-1"))
    }
}

#[expect(deprecated, reason = "people have SSH keys that sops accepts")]
fn ssh_key(text: &str) -> Result<Key, Problem> {
    let unusable = || {
        Problem::new("is not an SSH private key that age can use").hint("use an Ed25519 or RSA key")
    };
    let lines: Vec<&str> = text.lines().map(str::trim).chain([""]).collect();
    match ssh::Identity::from_buffer(Zeroizing::new(lines.join("\n")).as_bytes(), None)
        .map_err(|_| unusable())?
    {
        ssh::Identity::Encrypted(_) => Err(needs_passphrase()),
        identity => {
            let recipient = ssh::Recipient::try_from(identity.clone())
                .map_err(|_| unusable())?
                .to_string();
            Ok(Key {
                identity: Arc::new(identity),
                recipient,
            })
        }
    }
}

fn needs_passphrase() -> Problem {
    Problem::new("is protected by a passphrase, which kedge never asks for")
        .hint("use a key without one")
}

/// A new age key as the text of a key file, and its recipient.
#[expect(
    deprecated,
    reason = "older releases of sops and age cannot read post-quantum keys"
)]
pub fn generate_key() -> (SecretString, String) {
    let identity = x25519::Identity::generate();
    let recipient = identity.to_public().to_string();
    (
        [
            "# public key: ",
            &recipient,
            "\n",
            identity.to_string().expose_secret(),
            "\n",
        ]
        .concat()
        .into(),
        recipient,
    )
}

/// Writes a plain age file that each of the recipients can open. It is whole only after `finish`.
pub fn encrypting<W: Write>(recipients: &[String], out: W) -> Result<Encrypting<W>, Problem> {
    let recipients = recipients
        .iter()
        .map(|text| recipient(text))
        .collect::<Result<Vec<_>, _>>()?;
    let encryptor = Encryptor::with_recipients(recipients.iter().map(|recipient| &**recipient))
        .map_err(cannot_encrypt)?;
    encryptor.wrap_output(out).map_err(cannot_encrypt)
}

pub fn encrypt_stream(
    recipients: &[String],
    mut plain: impl Read,
    out: impl Write,
) -> Result<(), Problem> {
    let mut writer = encrypting(recipients, out)?;
    io::copy(&mut plain, &mut writer).map_err(cannot_encrypt)?;
    writer
        .finish()
        .and_then(|mut out| out.flush())
        .map_err(cannot_encrypt)
}

/// The `enc` field that gives `secret` to one recipient.
pub(super) fn wrap(recipient: &String, secret: &[u8]) -> Result<String, Problem> {
    let mut armor =
        ArmoredWriter::wrap_output(Vec::new(), Format::AsciiArmor).map_err(cannot_encrypt)?;
    encrypt_stream(std::slice::from_ref(recipient), secret, &mut armor)?;
    String::from_utf8(armor.finish().map_err(cannot_encrypt)?).map_err(cannot_encrypt)
}

fn cannot_encrypt(error: impl fmt::Display) -> Problem {
    Problem::new(format!("cannot encrypt: {error}"))
}

#[expect(deprecated, reason = "most recipients in use are X25519 or SSH keys")]
fn recipient(text: &str) -> Result<Box<dyn age::Recipient>, Problem> {
    fn parse<R: age::Recipient + std::str::FromStr + 'static>(
        text: &str,
    ) -> Option<Box<dyn age::Recipient>> {
        Some(Box::new(text.parse::<R>().ok()?))
    }
    let parsers = [
        parse::<x25519::Recipient>,
        parse::<pq::Recipient>,
        parse::<ssh::Recipient>,
    ];
    parsers.iter().find_map(|parse| parse(text)).ok_or_else(|| {
        // The text may be a private key pasted by mistake.
        let public = text.starts_with("age1") || text.starts_with("ssh-");
        let name = if public {
            format!("the recipient `{}`", text.escape_debug())
        } else {
            "a recipient".into()
        };
        Problem::new(format!("{name} is not an age or SSH public key"))
    })
}
