//! The server's requests and answers.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State, rejection::JsonRejection},
    http::{HeaderMap, StatusCode, header::HOST, uri::Authority},
    middleware::map_request,
    routing::{get, post},
};
use hotrow::{ErrorKind, Reader, Request};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(clap::Args, Clone, Copy)]
#[command(about = None, long_about = None)]
pub struct Limits {
    /// The largest body of a request
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = |size: &str| parse_size::parse_size(size))]
    max_body: u64,
    /// The most values in an answer. A small request of empty bags can ask for many
    #[arg(long, value_name = "COUNT", default_value_t = 1 << 20)]
    max_values: usize,
}

#[derive(Clone)]
pub struct Server {
    reader: Arc<Reader>,
    features: usize,
    limits: Limits,
}

/// There is one bag for each feature and sample, feature after feature.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Lookup {
    ids: Vec<i64>,
    /// The start of each bag, and then the end of the last. Without them, each id is a bag.
    offsets: Option<Vec<i64>>,
    weights: Option<Vec<f32>>,
}

#[derive(Serialize)]
struct Pooled {
    shape: [usize; 2],
    values: Vec<f32>,
}

type Refusal = (StatusCode, Json<Value>);

fn refusal(status: StatusCode, why: impl ToString) -> Refusal {
    (status, Json(json!({"error": why.to_string()})))
}

fn refusal_of(error: hotrow::Error) -> Refusal {
    match error.kind() {
        ErrorKind::InvalidInput => refusal(StatusCode::BAD_REQUEST, error),
        ErrorKind::Limit => refusal(StatusCode::PAYLOAD_TOO_LARGE, error),
        _ => refusal(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}

impl Server {
    pub fn new(reader: Arc<Reader>, limits: Limits) -> Self {
        Self { features: reader.features().len(), reader, limits }
    }

    pub fn routes(self) -> Router {
        let routes = Router::new().route("/lookup", post(lookup)).route("/model", get(model));
        routes
            .layer(DefaultBodyLimit::max(self.limits.max_body as usize))
            .layer(map_request(check_host))
            .with_state(self)
    }

    fn answer(&self, Lookup { ids, offsets, weights }: &Lookup) -> Result<Pooled, Refusal> {
        let request = match offsets {
            Some(offsets) => Request::new(offsets.len().saturating_sub(1).div_ceil(self.features), ids, offsets),
            None => Request::one_hot(ids.len().div_ceil(self.features), ids),
        };
        let request = weights.iter().fold(request, |request, weights| request.weights(weights));
        let (shape, most) = (self.reader.output_shape(&request).map_err(refusal_of)?, self.limits.max_values);
        if shape[0] * shape[1] > most {
            let why = format!("the answer would have shape {shape:?}, and the limit is {most} values");
            return Err(refusal(StatusCode::PAYLOAD_TOO_LARGE, why));
        }
        let values = self.reader.lookup(&request).map_err(refusal_of)?;
        // JSON has no infinity, and would give `null`.
        if !values.iter().all(|value| value.is_finite()) {
            return Err(refusal(StatusCode::BAD_REQUEST, "a pooled value is too large for an f32"));
        }
        Ok(Pooled { shape, values })
    }
}

async fn lookup(
    State(server): State<Server>,
    body: Result<Json<Lookup>, JsonRejection>,
) -> Result<Json<Pooled>, Refusal> {
    let Json(lookup) = body.map_err(|rejection| refusal(rejection.status(), rejection.body_text()))?;
    // A lookup may wait for a GPU or a disk, which the threads that serve connections must not.
    let answer = tokio::task::spawn_blocking(move || server.answer(&lookup)).await;
    answer.map_err(|panic| refusal(StatusCode::INTERNAL_SERVER_ERROR, panic))?.map(Json)
}

async fn model(State(Server { reader, .. }): State<Server>) -> Json<Value> {
    let features = reader.features().into_iter().map(|feature| {
        let [precision, placement] = [format!("{:?}", feature.precision), format!("{:?}", feature.placement)];
        json!({"table": feature.table, "rows": feature.rows, "width": feature.width, "precision": precision, "placement": placement})
    });
    Json(
        json!({"steps": reader.steps(), "pooling": format!("{:?}", reader.pooling()), "features": Vec::from_iter(features)}),
    )
}

/// A web page can point its own name at 127.0.0.1, and could then read the rows through its visitor's browser.
async fn check_host(headers: HeaderMap, request: axum::extract::Request) -> Result<axum::extract::Request, Refusal> {
    let named = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    match named.as_ref().map(Authority::host) {
        Some("127.0.0.1" | "localhost") => Ok(request),
        _ => Err(refusal(StatusCode::FORBIDDEN, "the `Host` header must name 127.0.0.1 or localhost")),
    }
}
