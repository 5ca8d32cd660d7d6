"""V-MPO's own settings."""

from rlfleet.agents.onpolicy.settings import OnPolicySettings
from rlfleet.agents.trust import TrustSettings


class VMPOSettings(OnPolicySettings):
    trust: TrustSettings = TrustSettings()
