/**
 * Producers for the gRPC ingestion service. Start with {@link
 * com.streamflow.ingest.IntegrationClient}.
 */
package com.streamflow.ingest;
