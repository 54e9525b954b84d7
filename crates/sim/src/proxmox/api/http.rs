//! pveproxy's HTTP: framing, the token, parameters, and errors in the status line.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{Method, Response};
use hyper::ext::ReasonPhrase;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::{Error, Reply, Request, multipart};

use crate::endpoint::Body;
use crate::proxmox::access::Caller;
use crate::proxmox::faults::Condition;
use crate::proxmox::worker::LOCK_WAIT;
use crate::proxmox::{Proxmox, Section};

const LARGEST_BODY: usize = 512 << 10;
const JSON: &str = "application/json;charset=UTF-8";

/// On a response that is none yet: the carrier is to wait its delay, and bring this request again.
#[derive(Clone)]
pub struct Again(pub http::Request<Bytes>);

/// For how many seconds a request has waited on a lock.
#[derive(Clone, Copy)]
struct Waited(u32);

impl Proxmox {
    pub fn serve(&mut self, host: &str, request: &http::Request<Bytes>) -> Response<Body> {
        let is_write = request.method() != Method::GET;
        if let Some(again) = self.wait_for_config(request) {
            return again;
        }
        if request.uri().path().contains("/cluster/mapping/usb") {
            self.lease_calls.count(is_write);
        } else {
            self.calls.count(is_write);
        }
        let mut reply = self.admit(host, request);
        if is_write && reply.is_ok() && self.faults.loses_reply() {
            reply = Err(Error::new(596, "Connection timed out"));
        }
        let response = match reply {
            Ok(envelope) => {
                let body = serde_json::to_vec(&envelope).expect("a JSON value has a JSON form");
                Response::builder()
                    .header(CONTENT_TYPE, JSON)
                    .body(Bytes::from(body).into())
            }
            Err(error) => self.refuse(&error),
        };
        response.expect("statuses and headers are constants")
    }

    /// An edit waits for a worker that has the config file, unless a `lock` in it says no at once.
    fn wait_for_config(&self, request: &http::Request<Bytes>) -> Option<Response<Body>> {
        let vm_path = request.uri().path().strip_suffix("/config")?;
        let vmid = vm_path.rsplit('/').next()?.parse().ok()?;
        let waited = request
            .extensions()
            .get()
            .map_or(0, |Waited(waited)| *waited);
        if request.method() != Method::PUT
            || waited == LOCK_WAIT
            || self.check_config_free(vmid).is_ok()
            || self.vms[&vmid].config.contains_key("lock")
        {
            return None;
        }
        let mut request = request.clone();
        request.extensions_mut().insert(Waited(waited + 1));
        let mut response = Response::new(Body {
            delay: self.pace.scale(1).to_std().unwrap_or_default(),
            ..Body::default()
        });
        response.extensions_mut().insert(Again(request));
        Some(response)
    }

    fn admit(&mut self, host: &str, request: &http::Request<Bytes>) -> Reply {
        if let Some(status) = self.failing_status(&Condition::EndpointFails(host.to_owned())) {
            return Err(failure(status));
        }
        self.check_responsive(host)?;
        let method = request.method();
        let path = request.uri().path();
        if ![Method::GET, Method::POST, Method::PUT, Method::DELETE].contains(method) {
            return Err(Error::new(501, format!("method '{method}' not available")));
        }
        let path = path
            .strip_prefix("/api2/json")
            .ok_or_else(|| format!("no such file '{path}'"))?;
        let token = request
            .headers()
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok());
        let token =
            token.and_then(|value| value.strip_prefix("PVEAPIToken")?.strip_prefix(['=', ' ']));
        match token.map(|token| percent_decode_str(token).decode_utf8_lossy()) {
            None => return Err(Error::new(401, "No ticket")),
            Some(token) if token != self.token() => {
                return Err(Error::new(401, "Authentication failed!"));
            }
            Some(_) => {}
        }
        let kind = request
            .headers()
            .get(CONTENT_TYPE)
            .and_then(|value| value.to_str().ok());
        let parameters = match kind {
            Some(kind) if kind.starts_with("multipart/form-data") && path.ends_with("/upload") => {
                let (fields, file) = multipart::parse(kind, request.body())?;
                self.uploaded = Some(file);
                fields
            }
            _ => parameters(request)?,
        };
        let request = Request {
            method: method.to_string(),
            path: path.to_owned(),
            parameters,
        };
        let reply = self.dispatch(host, Caller::Token, &request);
        self.uploaded = None;
        self.requests.insert(Arc::new(request));
        reply
    }

    fn refuse(&self, error: &Error) -> http::Result<Response<Body>> {
        let mut envelope = json!({"data": null});
        if !error.fields.is_empty() {
            envelope["errors"] = json!(error.fields);
        }
        let end = if error.status == 501 { "" } else { "\n" };
        envelope["message"] = json!(format!("{}{end}", error.message));
        let text = match error.status {
            401 | 595..=599 => String::new(),
            501 if !error.message.starts_with("Method") => error.message.clone(),
            502..=504 => format!(
                "<html><body><h1>{} {}</h1></body></html>",
                error.status, error.message
            ),
            _ => envelope.to_string(),
        };
        let mut response = Response::builder()
            .status(error.status)
            .header(CONNECTION, "close");
        if text.starts_with('{') {
            response = response.header(CONTENT_TYPE, JSON);
        }
        let first_line = error
            .message
            .lines()
            .next()
            .unwrap_or_default()
            .replace(char::is_control, " ");
        if let Ok(reason) = ReasonPhrase::try_from(first_line) {
            response = response.extension(reason);
        }
        let delay = self.pace.scale(error.delay).to_std().unwrap_or_default();
        response.body(Body {
            data: text.into(),
            trailers: None,
            delay,
        })
    }
}

/// What a host says when something behind its proxy is down, or a reverse proxy when the host is.
fn failure(status: u16) -> Error {
    let reason = match status {
        401 => "Authentication failed!",
        500 => "ipcc_send_rec[1] failed: Connection refused",
        595 => "Connection refused",
        596 => "Connection timed out",
        597 => "Broken pipe",
        _ => http::StatusCode::from_u16(status)
            .ok()
            .and_then(|status| status.canonical_reason())
            .unwrap_or("Unknown"),
    };
    Error::new(status, reason)
}

fn parameters(request: &http::Request<Bytes>) -> Result<Section, Error> {
    let method = request.method();
    let body = request.body();
    let kind = request
        .headers()
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok());
    let mut parameters = match kind.and_then(|kind| kind.split(';').next()).map(str::trim) {
        _ if request.headers().contains_key(TRANSFER_ENCODING) => {
            return Err(Error::new(501, "chunked transfer encoding not supported"));
        }
        _ if body.is_empty() => Section::new(),
        _ if method == Method::GET || method == Method::DELETE => {
            return Err(Error::new(
                501,
                format!("Unexpected content for method '{method}'"),
            ));
        }
        _ if body.len() > LARGEST_BODY => return Err(Error::new(501, "for data too large")),
        None | Some("application/x-www-form-urlencoded") => form(&String::from_utf8_lossy(body)),
        Some("application/json") => object(body)?,
        Some(other) => {
            return Err(Error::new(
                506,
                format!("upload 'Content-Type '{other}' not implemented"),
            ));
        }
    };
    parameters.extend(form(request.uri().query().unwrap_or_default()));
    Ok(parameters)
}

/// A bare `;` ends a pair and a second `=` ends its value. Repeats of a key are joined by NUL.
fn form(text: &str) -> Section {
    let decode = |text: &str| {
        percent_decode_str(&text.replace('+', " "))
            .decode_utf8_lossy()
            .into_owned()
    };
    let mut parameters = Section::new();
    for pair in text.split(['&', ';']).filter(|pair| !pair.is_empty()) {
        let mut parts = pair.split('=').map(decode);
        let key = parts.next().unwrap_or_default();
        let value = parts.next().unwrap_or_default();
        parameters
            .entry(key)
            .and_modify(|earlier| *earlier += &format!("\0{value}"))
            .or_insert(value);
    }
    parameters
}

fn object(body: &[u8]) -> Result<Section, Error> {
    let object: Map<String, Value> =
        serde_json::from_slice(body).map_err(|error| format!("malformed JSON string: {error}"))?;
    let scalar = |(key, value): (String, Value)| match value {
        Value::String(text) => Ok((key, text)),
        Value::Number(number) => Ok((key, number.to_string())),
        Value::Bool(flag) => Ok((key, u8::from(flag).to_string())),
        Value::Array(items) if items.iter().all(Value::is_string) => Ok((
            key,
            Vec::from_iter(items.iter().filter_map(Value::as_str)).join("\0"),
        )),
        _ => Err(Error::field(&key, "type check failed - got no scalar")),
    };
    object.into_iter().map(scalar).collect()
}
