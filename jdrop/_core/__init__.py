"""What every operation needs: argument checks, sharding, and whether dropout is on."""
