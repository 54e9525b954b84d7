//! Whether a request comes from the forge. Its payload is never parsed: it can only say that a
//! fetch is worthwhile.

use hmac::{Hmac, KeyInit, Mac};
use http::{HeaderMap, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Incoming};
use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

const LARGEST_BODY: usize = 5 << 20;
const SIGNATURES: [&str; 3] = [
    "x-hub-signature-256",
    "x-forgejo-signature",
    "x-gitea-signature",
];
const GITLAB_TOKEN: &str = "x-gitlab-token";

pub async fn authenticate(
    request: Request<Incoming>,
    secret: &SecretString,
) -> Result<(), StatusCode> {
    let (head, body) = request.into_parts();
    let secret = secret.expose_secret().as_bytes();
    if body.size_hint().lower() > LARGEST_BODY as u64 {
        return Err(StatusCode::PAYLOAD_TOO_LARGE);
    }
    let mut mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes a key of any length");
    let mut body = Limited::new(body, LARGEST_BODY);
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame.map_err(|_| StatusCode::PAYLOAD_TOO_LARGE)?.data_ref() {
            mac.update(data);
        }
    }
    let is_genuine = match (signature(&head.headers), head.headers.get(GITLAB_TOKEN)) {
        (Some(signature), _) => mac.verify_slice(&signature).is_ok(),
        // As digests, so that not even the length shows.
        (None, Some(token)) => Sha256::digest(token)[..]
            .ct_eq(&Sha256::digest(secret)[..])
            .into(),
        (None, None) => false,
    };
    if is_genuine {
        Ok(())
    } else {
        Err(StatusCode::UNAUTHORIZED)
    }
}

fn signature(headers: &HeaderMap) -> Option<Vec<u8>> {
    let text = SIGNATURES
        .into_iter()
        .find_map(|name| headers.get(name))?
        .to_str()
        .ok()?;
    hex::decode(text.trim_start_matches("sha256=")).ok()
}
