//! The caches, and the handlers that read and invalidate them.

use crate::{
    db::{self, Product, ProductKey, TenantId},
    failure::Failure,
};
use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post, put},
};
use floodwall::{Cache, Cached, ErrorKind, Floodwall, Written};
use sqlx::SqlitePool;

const DEFAULT_BANNER: &str = "Welcome";

#[derive(Clone)]
struct Shop {
    db: SqlitePool,
    wall: Floodwall,
    products: Cache<ProductKey, Product>,
    product_ids: Cache<TenantId, Vec<i64>>,
    banners: Cache<TenantId, String>,
}

fn tenant_tag(tenant: TenantId) -> String {
    format!("tenant:{tenant}")
}

pub fn router(wall: Floodwall, db: SqlitePool) -> Result<Router, floodwall::Error> {
    let pool = db.clone();
    let products = wall
        .cache::<ProductKey, Product>("product")
        .tags(|&(tenant, _)| [tenant_tag(tenant)])
        .batch_loader(move |keys| db::products(pool.clone(), keys))?;
    let product_ids = wall
        .cache::<TenantId, Vec<i64>>("product-ids")
        .tags(|&tenant| [tenant_tag(tenant)])
        .loader_with(db.clone(), db::product_ids)?;
    let banners = wall
        .cache::<TenantId, String>("banner")
        .tags(|&tenant| [tenant_tag(tenant)])
        .loader_with(db.clone(), db::banner)?;

    Ok(Router::new()
        .route("/tenants/{tenant}/products", get(list_products))
        .route("/tenants/{tenant}/products/{id}", put(save_product))
        .route("/tenants/{tenant}/sale", post(start_sale))
        .route("/tenants/{tenant}/banner", get(banner))
        .with_state(Shop { db, wall, products, product_ids, banners }))
}

/// The list is cached as ids, so a change to one product reloads no other.
async fn list_products(
    State(shop): State<Shop>,
    Path(tenant): Path<TenantId>,
) -> Result<Json<Vec<Cached<Product>>>, Failure> {
    let Some(ids) = shop.product_ids.get(&tenant).await? else { return Ok(Json(Vec::new())) };
    let keys: Vec<ProductKey> = ids.iter().map(|&id| (tenant, id)).collect();
    let products = shop.products.get_many(&keys).await?;
    // A product deleted since the ids were read is absent.
    Ok(Json(products.into_iter().flatten().collect()))
}

/// A banner is not worth waiting for, so only the caller that loads it waits.
async fn banner(State(shop): State<Shop>, Path(tenant): Path<TenantId>) -> Result<String, Failure> {
    let banner = match shop.banners.try_get(&tenant).await {
        Err(error) if error.kind() == ErrorKind::Busy => None,
        found => found?,
    };
    Ok(banner.as_deref().map_or(DEFAULT_BANNER, String::as_str).to_owned())
}

/// Names every key that the row feeds. The product may be new, so the ids are among them.
async fn save_product(
    State(shop): State<Shop>,
    Path((tenant, id)): Path<ProductKey>,
    Json(product): Json<Product>,
) -> Result<StatusCode, Failure> {
    let mut transaction = shop.db.begin().await?;
    db::save(&mut transaction, (tenant, id), &product).await?;
    let changes = shop
        .wall
        .changes()
        .key(&shop.products, &(tenant, id))
        .key(&shop.product_ids, &tenant)
        .key(&shop.banners, &tenant);
    answer(changes.invalidate_after(transaction.commit()).await)
}

/// One tag reaches all of a tenant's entries, in every cache.
async fn start_sale(
    State(shop): State<Shop>,
    Path(tenant): Path<TenantId>,
) -> Result<StatusCode, Failure> {
    let mut transaction = shop.db.begin().await?;
    db::halve_prices(&mut transaction, tenant).await?;
    let changes = shop.wall.changes().tag(tenant_tag(tenant));
    answer(changes.invalidate_after(transaction.commit()).await)
}

/// The commit alone decides the answer: an invalidation that missed Redis is replayed.
fn answer(written: Written<(), sqlx::Error>) -> Result<StatusCode, Failure> {
    if let Err(error) = written.invalidation {
        tracing::warn!("{error}");
    }
    written.result?;
    Ok(StatusCode::NO_CONTENT)
}
