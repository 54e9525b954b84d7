//! The way from a request to its handler: routing, validation, privileges, forwarding and quorum.

mod call;
mod cpu;
mod formats;
mod http;
mod multipart;
mod referee;
mod routes;
mod schema;
mod validation;
mod vm_options;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

pub use call::{Call, Error, Reply, Rows, merged};
use routes::{Handler, Need, ROUTES, Route};
pub use vm_options::{NIC_MODELS, is_numeric_option, is_option};

use super::access::Caller;
use super::faults::Condition;
use super::{Proxmox, Section};
use crate::guests::timeline::mix;

pub use self::http::Again;
pub use referee::Foreign;

const PAGE: usize = 50;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    pub method: String,
    /// Below `/api2/json`, and as it was sent.
    pub path: String,
    /// From the query and the body.
    pub parameters: Section,
}

impl Proxmox {
    pub fn serve_root(
        &mut self,
        method: &str,
        path: &str,
        parameters: &[(&str, &str)],
    ) -> Result<Value, String> {
        let parameters = parameters
            .iter()
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .collect();
        let request = Request {
            method: method.to_owned(),
            path: path.to_owned(),
            parameters,
        };
        let entry = self.hosts_up().next().ok_or("every host is down")?.clone();
        let mut envelope = self
            .dispatch(&entry, Caller::Root, &request)
            .map_err(|error| error.to_string())?;
        Ok(envelope["data"].take())
    }

    /// Gives the whole reply, with the result under `data`.
    fn dispatch(&mut self, entry: &str, caller: Caller, request: &Request) -> Reply {
        let (route, parameters) = self.route(request)?;
        let call = Call {
            caller,
            entry: entry.to_owned(),
            parameters,
        };
        if caller == Caller::Token && matches!(route.handler, Handler::Write(_)) {
            self.judge_write(request, route, &call);
        }
        self.check_need(route.need, &call)?;
        if route.path.starts_with("/nodes/") {
            self.forward(call.host())?;
        }
        self.validate(route, &call)?;
        if let Handler::Write(write) = route.handler {
            self.require_quorum(route, &call)?;
            self.schedule_rounds();
            let reply = write(self, &call)?;
            self.note_write(route, &call);
            return Ok(enveloped(reply));
        }
        // A host knows its own tasks first hand.
        let may_be_stale =
            caller == Caller::Token && !route.path.starts_with("/nodes/{node}/tasks");
        let stale = if may_be_stale {
            self.faults.stale_view()
        } else {
            None
        };
        let shuffle_seed = self.seed ^ self.calls.reads;
        stale
            .as_deref()
            .unwrap_or(self)
            .read(route.handler, &call, shuffle_seed)
    }

    /// This comes before validation, so a malformed id in the path gives 403.
    fn check_need(&self, need: Need, call: &Call) -> Result<(), Error> {
        let Need::On(template, privileges) = need else {
            return Ok(());
        };
        let path = match template.split_once('{') {
            Some((start, name)) => format!("{start}{}", call.text(name.trim_end_matches('}'))),
            None => template.to_owned(),
        };
        if call.caller == Caller::Token
            && !path
                .chars()
                .all(|letter| letter.is_alphanumeric() || "/._-".contains(letter))
        {
            return Err(Error::new(
                403,
                format!("Permission check failed (, {})", privileges.join("|")),
            ));
        }
        self.require_any(call.caller, &path, privileges)
    }

    fn validate(&self, route: &Route, call: &Call) -> Result<(), Error> {
        let errors = validation::errors(route.parameters, &call.parameters, "", self.version);
        if !errors.is_empty() {
            return Err(Error::fields(errors));
        }
        if call.caller == Caller::Root {
            return Ok(());
        }
        let for_root =
            schema::parameters(route.parameters, self.version).filter(|known| known.is_for_root);
        match for_root
            .flat_map(|known| known.names.split(' '))
            .find(|name| !["", "0"].contains(&call.text(name)))
        {
            Some(name) => Err(Error::field(name, "Only root may use this option.")),
            None => Ok(()),
        }
    }

    fn read(&self, handler: Handler, call: &Call, shuffle_seed: u64) -> Reply {
        let mut envelope = match handler {
            Handler::Read(read) => enveloped(read(self, call)?),
            Handler::Whole(read) => read(self, call)?,
            Handler::List(list) => {
                let mut rows: Vec<_> = (0..).zip(list(self, call)?).collect();
                rows.sort_by_key(|(index, _)| mix(mix(shuffle_seed) ^ index));
                enveloped(rows.into_iter().map(|(_, row)| row).collect())
            }
            Handler::Page(list) => {
                let rows = list(self, call)?;
                let limit = Some(call.number("limit").unwrap_or(PAGE)).filter(|limit| *limit > 0);
                let total = rows.len();
                let start = call.number("start").unwrap_or(0);
                json!({"total": total, "data": rows.into_iter().skip(start).take(limit.unwrap_or(total)).collect::<Value>()})
            }
            Handler::Write(_) => unreachable!("a write needs the live state"),
        };
        drop_nulls(&mut envelope["data"]);
        Ok(envelope)
    }

    fn route(&self, request: &Request) -> Result<(&'static Route, Section), Error> {
        let Request {
            method,
            path,
            parameters,
        } = request;
        // A volume's id takes the rest of the path, slashes and all.
        let most = if path.contains("/content/") {
            6
        } else {
            usize::MAX
        };
        let segments = path
            .trim_matches('/')
            .splitn(most, '/')
            .filter(|segment| !segment.is_empty());
        let segments: Vec<_> = segments
            .map(|segment| percent_decode_str(segment).decode_utf8_lossy())
            .collect();
        let fits = |route: &&Route| {
            let pattern = || route.path[1..].split('/');
            route.method == method
                && route.since <= self.version
                && pattern().count() == segments.len()
                && pattern()
                    .zip(&segments)
                    .all(|(part, segment)| part.starts_with('{') || part == segment)
        };
        let route = ROUTES.iter().flat_map(|routes| *routes).find(fits);
        let route = route
            .ok_or_else(|| Error::new(501, format!("Method '{method} {path}' not implemented")))?;
        let mut parameters = parameters.clone();
        for (part, segment) in route.path[1..]
            .split('/')
            .zip(&segments)
            .filter(|(part, _)| part.starts_with('{'))
        {
            let name = part.trim_matches(['{', '}']);
            if parameters
                .insert(name.to_owned(), segment.to_string())
                .is_some_and(|other| other != *segment)
            {
                return Err(Error::field(
                    name,
                    "duplicate parameter (already defined in URI) with conflicting values!",
                ));
            }
        }
        Ok((route, parameters))
    }

    fn forward(&self, host: &str) -> Result<(), Error> {
        if !self.hosts.contains_key(host) {
            let reason =
                format!("failed to get address info for: {host}: Name or service not known");
            return Err(format!("hostname lookup '{host}' failed - {reason}").into());
        }
        if !self.is_up(host) {
            return Err(Error::new(595, "No route to host"));
        }
        self.check_responsive(host)
    }

    fn check_responsive(&self, host: &str) -> Result<(), Error> {
        match self.failing_status(&Condition::HostHangs(host.to_owned())) {
            Some(status) => Err(Error::new(status, "Connection timed out").after(30)),
            None => Ok(()),
        }
    }

    fn require_quorum(&self, route: &Route, call: &Call) -> Result<(), Error> {
        if self.is_quorate() {
            return Ok(());
        }
        let timeout = |doing: &str, lock: &str| {
            Err(Error::from(format!(
                "{doing} failed: cfs-lock '{lock}' error: no quorum!"
            ))
            .after(10))
        };
        let verb = match route.method {
            "POST" => "create",
            "PUT" => "update",
            _ => "delete",
        };
        match route.path.rsplit('/').next() {
            Some("stop" | "shutdown") if !self.ha.manages(call.vmid()) => Ok(()),
            Some("{upid}") => Ok(()),
            Some("config") => {
                let file = format!(
                    "/etc/pve/nodes/{}/qemu-server/{}.conf.tmp.1",
                    call.host(),
                    call.vmid()
                );
                Err(format!("unable to open file '{file}' - Permission denied").into())
            }
            Some("{sid}") if route.method == "PUT" => {
                timeout("update resources config", "domain-ha")
            }
            Some("resources" | "{sid}") => timeout(&format!("{verb} resource"), "domain-ha"),
            Some("rules" | "{rule}") => timeout(&format!("{verb} ha rule"), "domain-ha"),
            Some("usb" | "{id}") => {
                timeout(&format!("{verb} hardware mapping"), "file-mapping_usb_cfg")
            }
            _ => Err("cluster not ready - no quorum?".into()),
        }
    }
}

/// `json!` would copy the data.
fn enveloped(data: Value) -> Value {
    Value::from_iter([("data", data)])
}

/// An unset field is absent, never null.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => {
            for item in items.iter_mut() {
                drop_nulls(item);
            }
        }
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for item in fields.values_mut() {
                drop_nulls(item);
            }
        }
        _ => {}
    }
}
