//! A text in Proxmox that is changed by compare-and-swap: the description of a USB mapping that
//! names no device. No step writes it, so it needs no permit.

use std::time::Duration;

use http::Method;

use super::{Error, ProxmoxClient, text};

const PATH: &str = "cluster/mapping/usb";
/// Proxmox wants a host and a device, and checks neither.
const NO_DEVICE: &str = "node=kedge,id=0000:0000";
/// How long each endpoint gets. A renewal must not wait long for a host that hangs.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct StoredLease {
    pub text: String,
    digest: String,
}

pub enum Swap {
    Done,
    /// This mapping, or another, has changed since it was read.
    Conflict,
    Forbidden,
}

impl ProxmoxClient {
    pub async fn lease(&self, id: &str) -> Result<Option<StoredLease>, Error> {
        let mut first_failure = None;
        for endpoint in self.endpoints() {
            match self.rows_from(endpoint, PATH, PATIENCE).await {
                Ok(rows) => {
                    if first_failure.is_some() {
                        self.prefer(endpoint);
                    }
                    let row = rows.iter().find(|row| row["id"] == id);
                    return Ok(row.map(|row| StoredLease {
                        text: text(&row["description"]),
                        digest: text(&row["digest"]),
                    }));
                }
                Err(error) => drop(first_failure.get_or_insert(error)),
            }
        }
        Err(first_failure.expect("there is at least one endpoint"))
    }

    /// Writes `text` only if the mapping is still as it was read, or still absent.
    pub async fn swap_lease(
        &self,
        id: &str,
        read: Option<&StoredLease>,
        text: String,
    ) -> Result<Swap, Error> {
        let mut params = vec![("map", NO_DEVICE.to_owned()), ("description", text)];
        let reply = match read {
            None => {
                params.push(("id", id.to_owned()));
                self.call(Method::POST, PATH, &params).await
            }
            // Proxmox would take either for "do not compare".
            Some(read) if ["", "0"].contains(&read.digest.as_str()) => return Ok(Swap::Conflict),
            Some(read) => {
                params.push(("digest", read.digest.clone()));
                let path = format!("{PATH}/{id}");
                self.call(Method::PUT, &path, &params).await
            }
        };
        let raced = [
            "modified configuration",
            "already defined",
            "does not exist",
        ];
        match reply {
            Ok(_) => Ok(Swap::Done),
            Err(error) if error.status() == Some(403) => Ok(Swap::Forbidden),
            Err(error) if raced.iter().any(|words| error.says(words)) => Ok(Swap::Conflict),
            Err(error) => Err(error),
        }
    }
}
