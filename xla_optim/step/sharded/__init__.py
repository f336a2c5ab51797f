"""Steps DTensors through their local shards, as a layer over the back ends."""
