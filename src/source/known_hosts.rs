//! OpenSSH's `known_hosts`, for a file other than the one that libgit2 reads by itself.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use regex::Regex;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use kedge_base::problem::Problem;

/// `key` is the server's public key in SSH's wire format.
pub fn check(file: &str, host: &str, port: u16, key: &[u8]) -> Result<(), Problem> {
    let host = host.to_ascii_lowercase();
    let name = if port == 22 {
        host.clone()
    } else {
        format!("[{host}]:{port}")
    };
    let shown = format!(
        "SHA256:{}",
        BASE64_STANDARD_NO_PAD.encode(Sha256::digest(key))
    );
    let kind = String::from_utf8_lossy(
        key.get(3)
            .and_then(|length| key.get(4..4 + usize::from(*length)))
            .unwrap_or_default(),
    );
    let encoded = BASE64_STANDARD.encode(key);
    let mut listed = Vec::new();
    for line in file
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'))
    {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["@revoked", _, _, key, ..] if key == encoded => {
                return Err(Problem::new(format!(
                    "revokes the host key of {name}, {shown}"
                )));
            }
            [hosts, kind, key, ..] if !hosts.starts_with('@') && matches(hosts, &name) => {
                listed.push((kind, key))
            }
            _ => {}
        }
    }
    if listed.iter().any(|(_, key)| *key == encoded) {
        Ok(())
    } else if listed.iter().any(|(listed, _)| *listed == kind) {
        Err(Problem::new(format!("lists another host key for {name}, which now shows {shown}"))
            .hint("someone may be in between: replace the entry only if the server's owner confirms this key"))
    } else {
        Err(Problem::new(format!("lists no {} host key for {name}, which shows {shown}", kind.escape_debug())).hint(
            format!("compare that with the published keys, then add every line of `ssh-keyscan -p {port} {host}`"),
        ))
    }
}

fn matches(hosts: &str, name: &str) -> bool {
    if let Some((salt, hash)) = hosts
        .strip_prefix("|1|")
        .and_then(|hashed| hashed.split_once('|'))
    {
        return BASE64_STANDARD
            .decode(salt)
            .is_ok_and(|salt| BASE64_STANDARD.encode(hmac_sha1(&salt, name)) == hash);
    }
    let fits = |pattern: &str| {
        let pattern = regex::escape(&pattern.to_ascii_lowercase())
            .replace(r"\*", ".*")
            .replace(r"\?", ".");
        Regex::new(&format!("^{pattern}$")).is_ok_and(|pattern| pattern.is_match(name))
    };
    hosts.split(',').any(fits)
        && !hosts
            .split(',')
            .filter_map(|pattern| pattern.strip_prefix('!'))
            .any(fits)
}

fn hmac_sha1(salt: &[u8], name: &str) -> impl AsRef<[u8]> {
    let mut mac = Hmac::<Sha1>::new_from_slice(salt).expect("HMAC takes a key of any length");
    mac.update(name.as_bytes());
    mac.finalize().into_bytes()
}
