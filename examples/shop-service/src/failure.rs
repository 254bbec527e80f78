//! Errors as HTTP statuses. Their details go to the log, not to the client.

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};
use floodwall::ErrorKind::{LoadTimeout, Overloaded, RedisDown, ShutDown, WaitTimeout};

pub struct Failure(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        tracing::error!("{:#}", self.0);
        let status = match self.0.downcast_ref().map(floodwall::Error::kind) {
            Some(Overloaded | RedisDown | ShutDown) => StatusCode::SERVICE_UNAVAILABLE,
            Some(LoadTimeout | WaitTimeout) => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, status.to_string()).into_response()
    }
}
