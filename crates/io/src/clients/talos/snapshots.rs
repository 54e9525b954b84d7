//! An etcd snapshot's way from a node, and back to one.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::stream::{BoxStream, StreamExt};
use tokio::time::timeout;
use tonic::Streaming;
use zeroize::Zeroizing;

use super::{Error, NodeClient};
use crate::clients::Fault;
use kedge_sys::wire::common::Data;
use kedge_sys::wire::machine as wire;

/// A download may take any time, as long as it moves.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
const LONGEST_UPLOAD: Duration = Duration::from_secs(3 * 3600);

pub struct Download(Streaming<Data>);

impl Download {
    pub async fn next(&mut self) -> Result<Option<Zeroizing<Vec<u8>>>, Error> {
        let chunk = timeout(LONGEST_SILENCE, self.0.message()).await;
        let chunk = chunk.map_err(|_| Fault::timed_out(LONGEST_SILENCE))??;
        Ok(chunk.map(|chunk| chunk.bytes.into()))
    }
}

impl NodeClient<'_> {
    pub(crate) async fn snapshot(&self) -> Result<Download, Error> {
        let request = futures::stream::iter([wire::EtcdSnapshotRequest {}]);
        let method = "/machine.MachineService/EtcdSnapshot";
        self.open_within(method, request, LONGEST_SILENCE)
            .await
            .map(Download)
    }

    pub(crate) async fn upload_snapshot(
        &self,
        plain: BoxStream<'static, io::Result<Zeroizing<Vec<u8>>>>,
    ) -> Result<(), Error> {
        // gRPC would take a stream that fails for one that has ended.
        let failure = Arc::new(OnceLock::new());
        let noted = failure.clone();
        let chunks = plain.filter_map(move |batch| {
            let batch = batch.map_err(|error| noted.set(error.to_string()));
            std::future::ready(batch.ok().map(|batch| Data {
                metadata: None,
                bytes: batch.to_vec(),
            }))
        });
        let method = "/machine.MachineService/EtcdRecover";
        let mut replies: Streaming<wire::EtcdRecoverResponse> =
            self.open_within(method, chunks, LONGEST_UPLOAD).await?;
        let reply = timeout(LONGEST_UPLOAD, replies.message()).await;
        reply.map_err(|_| Fault::timed_out(LONGEST_UPLOAD))??;
        match failure.get() {
            Some(why) => Err(Error::Unexpected(format!(
                "cannot read the snapshot: {why}"
            ))),
            None => Ok(()),
        }
    }

    async fn open_within<Q, R>(
        &self,
        method: &'static str,
        requests: impl futures::Stream<Item = Q> + Send + 'static,
        limit: Duration,
    ) -> Result<Streaming<R>, Error>
    where
        Q: prost::Message + 'static,
        R: prost::Message + Default + 'static,
    {
        let (transport, _) = self.admin.transport(self.address)?;
        let opened = timeout(limit, self.open(transport, method, requests)).await;
        let opened = opened.unwrap_or_else(|_| Err(Fault::timed_out(limit).into()));
        if let Err(Error::Transport(_)) = &opened {
            self.admin.forget(self.address);
        }
        opened.map_err(Error::with_cause)
    }
}
