/** What the producer and the consumer share: protocol, batches and connections. Not an API. */
package com.streamflow.client.internal;
