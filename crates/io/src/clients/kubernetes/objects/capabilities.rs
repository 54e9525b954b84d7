//! What the API server says of itself, as far as helm has to be told.

use std::net::{Ipv4Addr, SocketAddrV4};

use serde_json::Value;

use super::{items, text};
use crate::clients::kubernetes::{Error, Server};

impl Server {
    async fn describe(&self, path: &str) -> Result<Value, Error> {
        self.send(
            http::Request::get(path)
                .body(Vec::new())
                .map_err(|error| Error::Unexpected(error.to_string()))?,
        )
        .await
    }

    /// The same server, for a task that outlives this borrow.
    pub fn share(&self) -> Self {
        Self {
            client: self.client.clone(),
            collections: self.collections.clone(),
        }
    }

    pub async fn advertised_address(&self) -> Result<Option<Ipv4Addr>, Error> {
        let address =
            text(&self.describe("/api").await?["serverAddressByClientCIDRs"][0]["serverAddress"]);
        Ok(address
            .parse::<SocketAddrV4>()
            .ok()
            .map(|address| *address.ip()))
    }

    /// A chart's `.Capabilities`: the version of Kubernetes, and each API version alone and with
    /// each of its kinds.
    pub async fn capabilities(&self) -> Result<(String, Vec<String>), Error> {
        let groups = self.describe("/apis").await?;
        let versions = items(&groups["groups"]).flat_map(|group| items(&group["versions"]));
        let mut paths = vec![("/api", "v1".to_owned())];
        paths.extend(versions.map(|version| ("/apis", text(&version["groupVersion"]))));
        let mut served = Vec::new();
        for (root, version) in paths {
            // Helm also skips an aggregated API that is down.
            let listed = self
                .describe(&format!("{root}/{version}"))
                .await
                .unwrap_or_default();
            served.extend(
                items(&listed["resources"]).map(|it| format!("{version}/{}", text(&it["kind"]))),
            );
            served.push(version);
        }
        Ok((
            text(&self.describe("/version").await?["gitVersion"]),
            served,
        ))
    }
}
