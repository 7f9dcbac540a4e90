"""The CDP methods that a client of the relay may send. Every other is refused, including those of future versions.

Left out on purpose are the methods that write the host's files, go around the gate or the relay, or affect the whole
browser: `Tracing`, `Memory`, `SystemInfo`, `Extensions`, `PWA`, `Tethering`, `Browser.crash`, `Emulation.addScreen`,
`Page.addCompilationCache`, `Security.setIgnoreCertificateErrors`, `Target.exposeDevToolsProtocol`,
`Target.sendMessageToTarget` and `Target.setRemoteLocations`, among others. So are `Security.enable` and
`Network.getCertificate`, which would reveal the public key of the gate's certificates: see `GateAuthority`.
"""

from apps.browser.cdp.connection import list_methods

TARGET_METHODS = list_methods(
    Accessibility="disable enable getAXNodeAndAncestors getChildAXNodes getFullAXTree getPartialAXTree getRootAXNode "
    "queryAXTree",
    Animation="disable enable getCurrentTime getPlaybackRate releaseAnimations resolveAnimation seekAnimations "
    "setPaused setPlaybackRate setTiming",
    Audits="disable enable",
    CSS="disable enable forcePseudoState getBackgroundColors getComputedStyleForNode getInlineStylesForNode "
    "getMatchedStylesForNode getMediaQueries getPlatformFontsForNode getStyleSheetText startRuleUsageTracking "
    "stopRuleUsageTracking takeCoverageDelta",
    CacheStorage="deleteCache deleteEntry requestCacheNames requestCachedResponse requestEntries",
    DOM="describeNode disable discardSearchResults enable focus getAttributes getBoxModel getContentQuads getDocument "
    "getFlattenedDocument getFrameOwner getNodeForLocation getOuterHTML getSearchResults performSearch "
    "pushNodesByBackendIdsToFrontend querySelector querySelectorAll removeAttribute removeNode requestChildNodes "
    "requestNode resolveNode scrollIntoViewIfNeeded setAttributeValue setFileInputFiles setNodeValue setOuterHTML",
    DOMDebugger="getEventListeners",
    DOMSnapshot="captureSnapshot disable enable",
    DOMStorage="clear disable enable getDOMStorageItems removeDOMStorageItem setDOMStorageItem",
    Debugger="disable enable getScriptSource resume setSkipAllPauses",
    DeviceOrientation="clearDeviceOrientationOverride setDeviceOrientationOverride",
    Emulation="clearDeviceMetricsOverride clearGeolocationOverride clearIdleOverride resetPageScaleFactor "
    "setAutoDarkModeOverride setCPUThrottlingRate setDefaultBackgroundColorOverride setDeviceMetricsOverride "
    "setEmitTouchEventsForMouse setEmulatedMedia setEmulatedVisionDeficiency setFocusEmulationEnabled "
    "setGeolocationOverride setHardwareConcurrencyOverride setIdleOverride setLocaleOverride setPageScaleFactor "
    "setScriptExecutionDisabled setScrollbarsHidden setTimezoneOverride setTouchEmulationEnabled "
    "setUserAgentOverride setVirtualTimePolicy",
    Fetch="continueRequest continueResponse continueWithAuth disable enable failRequest fulfillRequest "
    "getResponseBody takeResponseBodyAsStream",
    HeapProfiler="collectGarbage disable enable",
    IO="close read",
    IndexedDB="clearObjectStore deleteDatabase deleteObjectStoreEntries disable enable getMetadata requestData "
    "requestDatabase requestDatabaseNames",
    Input="cancelDragging dispatchDragEvent dispatchKeyEvent dispatchMouseEvent dispatchTouchEvent "
    "emulateTouchFromMouseEvent imeSetComposition insertText setIgnoreInputEvents setInterceptDrags "
    "synthesizePinchGesture synthesizeScrollGesture synthesizeTapGesture",
    Inspector="disable enable",
    Log="clear disable enable",
    Network="clearBrowserCache clearBrowserCookies deleteCookies disable emulateNetworkConditions "
    "emulateNetworkConditionsByRule enable getAllCookies getCookies getRequestPostData getResponseBody "
    "loadNetworkResource overrideNetworkState setBlockedURLs setBypassServiceWorker setCacheDisabled setCookie "
    "setCookies setExtraHTTPHeaders setUserAgentOverride streamResourceContent",
    Page="addScriptToEvaluateOnNewDocument bringToFront captureScreenshot captureSnapshot close createIsolatedWorld "
    "disable enable getAppManifest getFrameTree getLayoutMetrics getNavigationHistory getResourceContent "
    "getResourceTree handleJavaScriptDialog navigate navigateToHistoryEntry printToPDF reload "
    "removeScriptToEvaluateOnNewDocument resetNavigationHistory screencastFrameAck setBypassCSP setDocumentContent "
    "setFontFamilies setFontSizes setInterceptFileChooserDialog setLifecycleEventsEnabled setWebLifecycleState "
    "startScreencast stopLoading stopScreencast",
    Performance="disable enable getMetrics",
    PerformanceTimeline="enable",
    Profiler="disable enable getBestEffortCoverage setSamplingInterval start startPreciseCoverage stop "
    "stopPreciseCoverage takePreciseCoverage",
    Runtime="addBinding awaitPromise callFunctionOn compileScript disable discardConsoleEntries enable evaluate "
    "getHeapUsage getProperties queryObjects releaseObject releaseObjectGroup removeBinding runIfWaitingForDebugger "
    "runScript terminateExecution",
    Storage="clearDataForOrigin clearDataForStorageKey getStorageKey getStorageKeyForFrame getUsageAndQuota",
    WebAuthn="addCredential addVirtualAuthenticator clearCredentials disable enable getCredential getCredentials "
    "removeCredential removeVirtualAuthenticator setAutomaticPresenceSimulation setUserVerified",
)
"""For a session with a page, a frame or a worker. Chromium confines each, and the ids in it, to that target."""

CONTEXT_METHODS = list_methods(
    Browser="cancelDownload grantPermissions resetPermissions setPermission",
    Storage="clearCookies getCookies setCookies",
    Target="createTarget",
)
"""These act on the context that their `browserContextId` names."""

BROWSER_METHODS = list_methods(
    Browser="getVersion getWindowBounds getWindowForTarget setWindowBounds",
    Target="activateTarget closeTarget getTargetInfo getTargets",
)
"""These act on the target or the window that they name, or only read."""

SESSION_METHODS = list_methods(Target="attachToBrowserTarget attachToTarget detachFromTarget setAutoAttach")
"""These manage the child sessions of the session that sends them."""
